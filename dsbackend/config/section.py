"""What every section is made of: a frozen model whose fields each carry a status.

A field is declared with `honoured`, `tuning` or `refused`. That one word decides what loading does with the key, what
`dsbackend check` prints and what docs/config.md says.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, Field


class Status(Enum):
    HONOURED = "honoured"
    TUNING = "tuning"  # Accepted: it tunes a mechanism that dsbackend does not have or need.
    REFUSED = "refused"  # An error when switched on.


def _declare(status: Status, default: Any, description: str, **notes: Any) -> Any:
    """Declare a field. `notes` are the optional attributes of `Key`."""
    return Field(default, description=description, json_schema_extra={"notes": {"status": status.value, **notes}})


honoured = partial(_declare, Status.HONOURED)
tuning = partial(_declare, Status.TUNING)
refused = partial(_declare, Status.REFUSED)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # An unknown key is an error in a strict section and a warning elsewhere, as in DeepSpeed.
    strict: ClassVar[bool] = False
    # Old boolean keys that, when true, stand for a value further down: name -> (path in this section, value).
    old_switches: ClassVar[dict[str, tuple[tuple[str, ...], Any]]] = {}
    # What to say about unknown keys that people often write here, where the nearest known key would mislead.
    hints: ClassVar[dict[str, str]] = {}
    # Sets of unknown keys that a client adds together. A warning would name a key that the user cannot remove.
    injected: ClassVar[tuple[set[str], ...]] = ()

    @property
    def is_on(self) -> bool:
        """Whether the section's keys apply."""
        return getattr(self, "enabled", True)


@dataclass(frozen=True)
class Key:
    """One field of a section, as it was declared."""

    name: str
    status: Status
    default: Any
    description: str
    section: type[Section] | None  # Set if the key holds further keys.
    aliases: tuple[str, ...] = ()
    stage3_only: bool = False
    auto_is_value: bool = False  # "auto" means something to us here, and no integration fills it in.
    free_form: bool = False  # Holds a constructor's arguments, whose names are checked by what is being built.


@cache
def keys_of(section: type[Section]) -> dict[str, Key]:
    keys = {}
    for name, field in section.model_fields.items():
        extra: Any = field.json_schema_extra
        notes = {**extra["notes"], "status": Status(extra["notes"]["status"])}
        inner = _section_in(field.annotation)
        keys[name] = Key(name, default=field.default, description=field.description or "", section=inner, **notes)
    return keys


def all_keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield every key at any depth, with its dotted name."""
    for name, key in keys_of(section).items():
        yield prefix + name, key
        if key.section:
            yield from all_keys(key.section, f"{prefix}{name}.")


def _section_in(annotation: Any) -> type[Section] | None:
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type(Section)) and issubclass(candidate, Section):
            return candidate
    return None
