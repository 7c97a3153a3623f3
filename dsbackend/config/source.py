"""From a path or base64 to a dict. The syntax is Hjson, as in DeepSpeed: JSON with comments and forgiving commas."""

import base64
import os
from collections.abc import Mapping
from typing import Any

import hjson

from dsbackend.config.messages import printable, show
from dsbackend.errors import ConfigError

MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 32


def read_source(given: Any) -> tuple[dict[str, Any], str]:
    """Return the config as a dict, and the name that messages give it."""
    if isinstance(given, dict):
        raw = given
        source = "config dict"
    elif isinstance(given, os.PathLike) or (isinstance(given, str) and os.path.exists(given)):
        source = os.fsdecode(given)
        raw = _parse(_read_file(source), source)
    elif isinstance(given, str):
        source = "base64 config"
        raw = _parse(_decode_base64(given), source)
    else:
        raise ConfigError(f"A config is a dict, a path or base64 text, but a {type(given).__name__} was given.")
    _check_depth(raw, source)
    return raw, source


def _read_file(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(f"{path}: the config cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8 text. Save the file with the encoding UTF-8.") from None


def _decode_base64(given: str) -> str:
    try:
        text = base64.b64decode("".join(given.split()), altchars=b"-_", validate=True).decode("utf-8-sig")
    except ValueError:
        text = ""
    if ":" in text:  # Some mistyped file names are valid base64 too.
        return text
    if given.lstrip().startswith("{"):
        raise ConfigError(f"The config {printable(given)} is JSON text. Pass it as a dict (json.loads), or as a path.")
    raise ConfigError(
        f"The config {given[:500]!r} is neither a file (the working directory is {os.getcwd()}) nor base64 of a config."
    )


def _parse(text: str, source: str) -> dict[str, Any]:
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(
            f"{source} is over {MAX_CHARACTERS // 1024} KiB, the limit for a config. Is it the right file?"
        )
    if "\0" in text:
        raise ConfigError(f"{source} is not UTF-8 text: it holds NUL bytes. Save the file with the encoding UTF-8.")
    if not text.strip():
        raise ConfigError(f'{source} is empty. The smallest config is {{"train_micro_batch_size_per_gpu": 1}}.')

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        section: dict[str, Any] = {}
        for key, value in pairs:
            if key in section:
                raise ConfigError(
                    f"{source}: {printable(key)} is given twice, as {show(section[key])} and {show(value)}. Keep one."
                )
            section[key] = value
        return section

    try:
        raw = hjson.loads(text, object_pairs_hook=without_duplicates)
    except ConfigError:
        raise
    except hjson.HjsonDecodeError as error:
        raise ConfigError(f"{source}: {_describe_syntax_error(error, text)}") from None
    except RecursionError:
        raise _too_deep(source) from None
    except IndexError:  # Hjson reads past the end of the text.
        raise ConfigError(f"{source} ends inside a comment or a string. Close it.") from None
    except (OverflowError, ValueError):
        raise ConfigError(f"{source} holds a number that is too large to read. Write a smaller one.") from None
    if not isinstance(raw, dict):
        raise ConfigError(f'{source} holds {show(raw)}. It should be a JSON object: {{"key": value, ...}}.')
    return raw


def _describe_syntax_error(error: hjson.HjsonDecodeError, text: str) -> str:
    if not text[error.pos :].strip():
        return (
            f"the text ends, at line {error.lineno}, while a bracket or a quote is still open. Close it. "
            "A value without quotes runs to the end of its line, so it may have swallowed a bracket."
        )
    line = text.split("\n")[error.lineno - 1]
    excerpt = line[max(0, error.colno - 40) :].strip()
    return f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}): {printable(excerpt)}"


def _check_depth(value: Any, source: str, depth: int = 0) -> None:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        if depth >= MAX_DEPTH:
            raise _too_deep(source)
        for item in value:
            _check_depth(item, source, depth + 1)


def _too_deep(source: str) -> ConfigError:
    return ConfigError(
        f"{source} nests more than {MAX_DEPTH} levels deep, the limit for a config. Is it the right file?"
    )
