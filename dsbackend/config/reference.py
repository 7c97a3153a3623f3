"""Writes the key tables of docs/config.md from the models: `python -m dsbackend.config.reference docs/config.md`."""

import json
import sys
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from dsbackend.config.absent import Feature
from dsbackend.config.root import Config
from dsbackend.config.section import Key, Section, Status, all_keys, keys_of

MARKER = "<!-- Generated below this line by `python -m dsbackend.config.reference docs/config.md`. -->"

_STATUS_WORDS = {Status.HONOURED: "honoured", Status.TUNING: "no effect", Status.REFUSED: "refused"}


def updated(page: str) -> str:
    """Return the page with everything after the marker written anew."""
    parts = [page.partition(MARKER)[0] + MARKER, "## Top level", _table(Config)]
    for name, key in all_keys(Config):
        if key.section:
            unknown_keys = "An unknown key is an error." if key.section.strict else ""
            parts += [f"## `{name}`", f"{_meaning(key)} {unknown_keys}".strip(), _table(key.section)]
    return "\n\n".join(parts) + "\n"


def _table(section: type[Section]) -> str:
    rows = ["| Key | Default | Status | Meaning |", "|---|---|---|---|"]
    for key in keys_of(section).values():
        if not key.section:
            choices = ", ".join(f"`{choice}`" for choice in _choices(section.model_fields[key.name].annotation))
            meaning = _meaning(key) + (f" One of {choices}." if choices and not key.auto_is_value else "")
            rows.append(f"| `{key.name}` | {_default(key)} | {_STATUS_WORDS[key.status]} | {meaning} |")
    for name, (path, value) in section.old_switches.items():
        rows.append(f'| `{name}` | `false` | honoured | Old spelling of `{".".join(path)}` `"{value}"`. |')
    return "\n".join(rows)


def _meaning(key: Key) -> str:
    sentences = [key.description]
    if key.stage3_only and key.status is Status.HONOURED:
        sentences.append("Stage 3 only.")
    if key.aliases:
        sentences.append(f"Also spelt {' or '.join(f'`{alias}`' for alias in key.aliases)}.")
    return " ".join(sentences)


def _default(key: Key) -> str:
    if isinstance(key.default, Feature):
        return "off"
    if key.default in (None, "", [], {}):
        return "none"
    if key.default == sys.maxsize:
        return "unlimited"
    return f"`{json.dumps(key.default)}`"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(updated(page.read_text(encoding="utf-8")), encoding="utf-8")
