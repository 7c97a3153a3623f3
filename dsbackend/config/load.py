"""`load_config`: from what a user passes to a valid `Config`, or to one error that lists what is wrong."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dsbackend.config import rules
from dsbackend.config.effects import Effect, KeyEffect, effects_of
from dsbackend.config.keys import KeyMatcher
from dsbackend.config.messages import fault, listing
from dsbackend.config.root import Config, Origin
from dsbackend.config.source import read_source
from dsbackend.errors import ConfigError, UnsupportedError

_ADVICE_BY_PREFIX = {
    "bool_": "It should be true or false",
    "int_": "It should be a whole number",
    "float_": "It should be a number",
    "string_": "It should be text in quotes",
    "list_": "It should be a list",
    "dict_": "It should be a section in braces",
}


def load_config(config: dict[str, Any] | str | os.PathLike[str] | Config) -> Config:
    """Read and check a DeepSpeed config.

    Batch sizes depend on the number of ranks, so they are checked later, by `Config.batch_sizes`.

    Args:
        config: A dict, which is not changed, the path of a file, or JSON in base64.

    Returns:
        The config, with defaults for the keys that it leaves out.

    Raises:
        ConfigError: The config is invalid.
        UnsupportedError: It switches on a feature that dsbackend lacks.
    """
    if isinstance(config, Config):
        return config
    raw, source = read_source(config)
    matcher = KeyMatcher(Config, raw, source)
    loaded = _validate(matcher, source)

    effects = effects_of(matcher.settings, loaded, loaded.zero_optimization.stage)
    refusals = [_refusal(entry) for entry in effects if entry.effect is Effect.REFUSED]
    refusals += rules.refusals(loaded)
    if refusals:
        raise UnsupportedError(listing(source, refusals))

    warnings: list[str] = []
    loaded._origin = Origin(raw, source, warnings, effects, matcher.settings)
    if faults := list(rules.contradictions(loaded)):
        raise ConfigError(listing(source, faults))
    warnings.extend(f"{source}: {warning}" for warning in [*matcher.warnings, *rules.doubts(loaded)])
    return loaded


def _validate(matcher: KeyMatcher, source: str) -> Config:
    try:
        config = Config.model_validate(matcher.values)
    except ValidationError as error:
        by_key: dict[str, str] = {}  # A list or a union fails more than once.
        for details in error.errors():
            setting = matcher.setting_at(details["loc"])
            by_key.setdefault(setting.key, fault(setting.key, setting.value, _advice(details)))
        raise ConfigError(listing(source, [*matcher.faults, *by_key.values()])) from None
    if matcher.faults:
        raise ConfigError(listing(source, matcher.faults))
    return config


def _advice(details: ErrorDetails) -> str:
    advice = details["msg"].removeprefix("Value error, ").replace("Input should", "It should").replace("'", '"')
    for prefix, plain_words in _ADVICE_BY_PREFIX.items():
        if details["type"].startswith(prefix):
            advice = plain_words
    if isinstance(details["loc"][-1], int):
        advice = advice.replace("It should", "Each item should")
    given = details["input"]
    if isinstance(given, str) and given.rstrip().endswith(","):
        return (
            f"{advice}. JSON spells true, false and null in lower case and puts text in quotes; "
            "any other bare word runs to the end of its line, comma included."
        )
    if isinstance(given, str) and given.strip(" .").lower() == "auto":
        return f'{advice}, or exactly "auto": clients fill in no other spelling.'
    return f"{advice}."


def _refusal(entry: KeyEffect) -> str:
    feature = entry.detail.replace("`", "")
    advice = f"dsbackend lacks this feature: {feature} Remove the key or switch it off."
    if isinstance(entry.value, Mapping):
        return f"{entry.key} is switched on. {advice}"
    return fault(entry.key, entry.value, advice)
