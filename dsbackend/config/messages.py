"""How a config's faults are worded: the source, the key, the value, then what would be right."""

import json
import textwrap
from typing import Any

_MAX_SHOWN = 80


def show(value: Any) -> str:
    """Write a value as it would stand in a JSON file, on one short line."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # A dict given in Python may have keys that JSON cannot hold.
        text = repr(value)
    return printable(text)


def printable(text: str) -> str:
    """Shorten users' text and expose its invisible characters, which are often the fault itself."""
    visible = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_MAX_SHOWN])
    return visible + (" [...]" if len(text) > _MAX_SHOWN else "")


def fault(key: str, value: Any, advice: str) -> str:
    return f"{key} is {show(value)}. {advice}"


def listing(source: str, faults: list[str]) -> str:
    if len(faults) == 1:
        return f"{source}: {faults[0]}"
    return f"{source} has {len(faults)} problems:\n" + textwrap.indent("\n".join(faults), "  - ")
