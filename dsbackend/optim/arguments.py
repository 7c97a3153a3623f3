"""Checks of `optimizer.params` and `scheduler.params` against the constructor that will receive them."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dsbackend.config.values import is_auto, unquote
from dsbackend.errors import ConfigError, UnsupportedError

REQUIRED = inspect.Parameter.empty


def defaults_of(constructor: Callable[..., Any]) -> dict[str, Any]:
    """Each argument after the first (the parameters, or the optimizer) with its default, or REQUIRED."""
    _, *arguments = inspect.signature(constructor).parameters.values()
    return {argument.name: argument.default for argument in arguments}


def as_meant(params: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which numbers and booleans in quotes are numbers and booleans."""
    return {key: unquote(value) for key, value in params.items()}


def suggestion(written: str, known: Iterable[str]) -> str:
    """A sentence that gives the nearest known name, or all of them if none is near."""
    by_lowercase = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(written.lower(), by_lowercase, n=1)
    if nearest:
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    return f"The choices are {', '.join(sorted(by_lowercase.values()))}."


def check_arguments(
    section: str, type: str, given: Mapping[str, Any], defaults: Mapping[str, Any], auto: Collection[str]
) -> None:
    """Check that each key is known, that its value is of its default's kind, and that none is missing."""
    for key in [*given, *auto]:
        if key not in defaults:
            value = given.get(key, "auto")
            raise ConfigError(
                f"{section}.params.{key} (set to {value!r}) is not an argument of {type}. {suggestion(key, defaults)}"
            )
    for key, value in given.items():
        if is_auto(value):
            raise ConfigError(
                f'{section}.params.{key} is still "auto". The Hugging Face Trainer and Accelerate fill that in; '
                "in any other program, give the value."
            )
        if expected := _unmet_kind(value, defaults[key], per_group=section == "scheduler"):
            raise ConfigError(f"{section}.params.{key} is {value!r}, but {type} needs {expected}.")
    for key, default in defaults.items():
        if default is REQUIRED and key not in given and key not in auto:
            raise ConfigError(f"{section}.params.{key} is missing, and {type} has no default for it.")


@contextmanager
def naming_section(section: str, type: str, given: Mapping[str, Any]) -> Iterator[None]:
    """Say which part of the config a constructor's complaint is about."""
    try:
        yield
    except (ConfigError, UnsupportedError) as error:
        raise error.__class__(f"In {section}.params, {error}") from None
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise ConfigError(f"{type} refused {section}.params {dict(given)}: {error}") from error


def _unmet_kind(value: Any, default: Any, per_group: bool) -> str | None:
    values = value if isinstance(value, list | tuple) else None
    if isinstance(default, bool):
        return None if isinstance(value, int) and value in (0, 1) else "true or false"
    if isinstance(default, int | float):
        numbers = values if per_group and values else [value]
        return None if all(map(_is_number, numbers)) else "a number"
    if isinstance(default, tuple):
        fits = values and len(values) == len(default) and all(item is None or _is_number(item) for item in values)
        return None if fits else f"a list of {len(default)} numbers"
    if isinstance(default, str):
        return None if isinstance(value, str) else "a name in quotes"
    return None


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool)
