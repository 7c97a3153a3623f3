"""What each written key will do, given its status and the rest of the config."""

from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from dsbackend.config.keys import Path, Setting
from dsbackend.config.section import Section, Status, keys_of


class Effect(Enum):
    HONOURED = "honoured"
    AUTO = "auto"
    OFF = "off"
    NONE = "no effect"
    IGNORED = "ignored"
    REFUSED = "refused"


class KeyEffect(NamedTuple):
    key: str  # Dotted, in the user's spelling.
    value: Any
    effect: Effect
    detail: str


def effects_of(settings: list[Setting], config: Section, stage: int) -> list[KeyEffect]:
    undecided = {setting.path[:-1] for setting in settings if setting.is_auto and setting.path[-1] == "enabled"}
    return [KeyEffect(setting.key, setting.value, *_judge(setting, config, stage, undecided)) for setting in settings]


def would_apply(setting: Setting, config: Section) -> bool:
    """Whether a value in place of this "auto" would take effect at some stage."""
    is_switch = setting.path[-1] in ("enabled", "type") and setting.path[-2:-1] != ("params",)
    filled = replace(setting, path=setting.path[:-1] if is_switch else setting.path, is_auto=False)
    return _judge(filled, config, 3, set())[0] is Effect.HONOURED


def _judge(setting: Setting, config: Section, stage: int, undecided: set[Path]) -> tuple[Effect, str]:
    if setting.is_auto:
        return Effect.AUTO, "Left to the client."
    if setting.is_injected:
        return Effect.NONE, "Clients add this key, and DeepSpeed ignores it too."
    if not setting.path:
        return Effect.IGNORED, "See the warning."

    value: Any = config
    needs_stage3 = False
    for depth, name in enumerate(setting.path):
        if value is None:
            return Effect.NONE, f"{setting.path[0]} has no type."
        if not value.is_on:
            section = setting.path[:depth]
            state = "off unless the client switches it on" if section in undecided else "switched off"
            return Effect.OFF, f"{'.'.join(section)} is {state}."
        holder: type[Section] = type(value)
        key = keys_of(holder)[name]
        value = getattr(value, name)
        needs_stage3 |= key.stage3_only
        if key.status is Status.REFUSED:
            is_on = value.is_on if isinstance(value, Section) else bool(value)
            return (Effect.REFUSED, key.description) if is_on else (Effect.OFF, "Switched off.")
        if key.free_form:
            break

    if setting.value is None and not key.free_form:
        return Effect.OFF, "Not set, so the default applies."
    if key.status is Status.TUNING:
        return Effect.NONE, key.description
    if needs_stage3 and stage != 3:
        return Effect.NONE, "Applies only at ZeRO stage 3."
    return Effect.HONOURED, key.description
