"""Matching the keys that a user wrote to the models' fields: old spellings, "auto", and keys that we do not know."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsbackend.config.absent import Feature
from dsbackend.config.messages import fault, printable, show
from dsbackend.config.section import Key, Section, all_keys, keys_of
from dsbackend.config.values import as_bool, is_auto, plain_sequence, unquote
from dsbackend.errors import ConfigError

MAX_UNKNOWN_KEYS = 200

# JSON has no comments, so people write them as keys. "$schema" is for editors.
_COMMENT_PREFIXES = ("_", "#", "//", "$")
# What word processors and web pages leave around a key. Hjson takes it for part of the name.
_PASTED_CHARACTERS = "\"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb \t\u00a0\u3000\u200b\ufeff"

Path = tuple[str, ...]


@dataclass(frozen=True)
class Setting:
    """One key as the user wrote it."""

    key: str  # Dotted, in the user's spelling.
    value: Any
    path: Path  # Of the field that it sets; empty if there is none.
    is_auto: bool = False
    is_injected: bool = False  # See `Section.injected`.


class KeyMatcher:
    """Walks a raw config. `values` is then the same config under the fields' names, ready for pydantic."""

    def __init__(self, root: type[Section], raw: Mapping[str, Any], source: str) -> None:
        self.values: dict[str, Any] = {}
        self.settings: list[Setting] = []
        self.faults: list[str] = []
        self.warnings: list[str] = []
        self._root = root
        self._source = source
        self._unknown_keys = 0
        self._set_by: dict[Path, Setting] = {}
        self._match_section(root, raw, prefix="", path=())

    def setting_at(self, location: tuple[Any, ...]) -> Setting:
        """Return what the user wrote for the field at or above `location`."""
        while location and location not in self._set_by:
            location = location[:-1]
        return self._set_by[location]

    def _match_section(self, section: type[Section], given: Mapping[str, Any], prefix: str, path: Path) -> None:
        keys = _keys_by_spelling(section)
        for name, value in given.items():
            written = prefix + printable(str(name))
            key = keys.get(name)
            if name in section.old_switches:
                inner_path, meaning = section.old_switches[name]
                self._match_old_switch(Setting(written, value, (*path, *inner_path)), meaning)
            elif any(name in names and names <= given.keys() for names in section.injected):
                self.settings.append(Setting(written, value, (), is_injected=True))
            elif key is None:
                switched_off = as_bool(given.get("enabled")) is False and "enabled" in keys
                self._unknown(section, str(name), Setting(written, value, ()), section.strict and not switched_off)
            elif key.section and name != key.name and key.name in given:
                self.settings.append(Setting(written, value, ()))
                self.warnings.append(f"{written} is ignored, because {prefix}{key.name} is there too. Keep one.")
            else:
                self._match_key(key, Setting(written, value, (*path, key.name)))

    def _match_key(self, key: Key, setting: Setting) -> None:
        value = setting.value
        if is_auto(value) and not key.auto_is_value:
            self._leave_to_client(setting.key, setting.path)
        elif value is None and setting.path == ("gradient_clipping",):
            # Elsewhere null means the default. Here that would clip at 1.0, which is not what null suggests.
            self.faults.append(fault(setting.key, value, "It should be a number, or 0 for no clipping."))
        elif value is None:
            self.settings.append(setting)
        elif setting.path == ("zero_optimization",) and isinstance(value, bool):
            self._set(Setting(setting.key, value, (*setting.path, "stage")), int(value))
        elif isinstance(key.default, Feature):
            self._match_feature(key.default, setting)
        elif not key.section and not key.free_form:
            self._set(setting, value)
        elif not isinstance(value, Mapping):
            self.faults.append(fault(setting.key, value, f"It should be a section, such as {_example(key)}."))
        elif key.section:
            self._match_section(key.section, value, f"{setting.key}.", setting.path)
        else:
            self._match_arguments(setting)

    def _match_old_switch(self, setting: Setting, meaning: Any) -> None:
        switch = as_bool(setting.value)
        if is_auto(setting.value):
            self._leave_to_client(setting.key, setting.path)
        elif switch:
            self._set(setting, meaning)
        elif switch is None and setting.value is not None:
            self.faults.append(fault(setting.key, setting.value, "It should be true or false."))
        else:
            self.settings.append(setting)

    def _match_feature(self, feature: Feature, setting: Setting) -> None:
        switch = feature.switch_in(setting.value)
        if is_auto(switch):
            self._leave_to_client(f"{setting.key}.enabled", setting.path)
            return
        self._set(setting, {"enabled": False if switch is None else switch})
        if isinstance(setting.value, Mapping) and "enabled" not in setting.value:
            for name in difflib.get_close_matches("enabled", map(str, setting.value), n=1, cutoff=0.8):
                self.warnings.append(f"{setting.key}.{printable(name)} is ignored. The nearest known key is enabled.")

    def _match_arguments(self, arguments: Setting) -> None:
        for name, given in arguments.value.items():
            value = plain_sequence(given)
            setting = Setting(f"{arguments.key}.{printable(str(name))}", value, (*arguments.path, str(name)))
            items = value if isinstance(value, list | tuple) else [value]
            if any(is_auto(item) for item in items):
                self._leave_to_client(setting.key, setting.path)
            else:
                self._set(setting, unquote(value))

    def _leave_to_client(self, written: str, path: Path) -> None:
        self.settings.append(Setting(written, "auto", path, is_auto=True))

    def _set(self, setting: Setting, value: Any) -> None:
        *sections, name = setting.path
        target = self.values
        for section in sections:
            target = target.setdefault(section, {})
        earlier = self._set_by.setdefault(setting.path, setting)
        if earlier is not setting and unquote(target[name]) != unquote(value):
            advice = f"But {earlier.key}, which sets the same thing, is {show(earlier.value)}. Keep one of the two."
            self.faults.append(fault(setting.key, setting.value, advice))
        target.setdefault(name, value)
        self.settings.append(setting)

    def _unknown(self, section: type[Section], name: str, setting: Setting, is_error: bool) -> None:
        known = [*_keys_by_spelling(section), *section.old_switches]
        bare_name = name.strip(_PASTED_CHARACTERS)
        if bare_name in known:
            self.faults.append(
                f"{setting.key} has curly quotes, spaces or invisible characters in its name ({name[:80]!a}). "
                f'Retype it as "{bare_name}".'
            )
            return
        if name.startswith(_COMMENT_PREFIXES) and name.lstrip("_$") not in known and not is_error:
            return
        self._unknown_keys += 1
        if self._unknown_keys > MAX_UNKNOWN_KEYS:
            raise ConfigError(f"{self._source} has over {MAX_UNKNOWN_KEYS} unknown keys. Is it the right file?")
        advice = section.hints.get(name) or self._suggest(name, known)
        self.settings.append(setting)
        if is_error:
            self.faults.append(f"{setting.key} (set to {show(setting.value)}) is not a known key. {advice}")
        else:
            self.warnings.append(f"{setting.key} is not a known key and is ignored. {advice}")

    def _suggest(self, name: str, known: list[str]) -> str:
        everywhere = dict(all_keys(self._root))
        if "." in name and name in everywhere:
            parent, _, child = name.rpartition(".")
            return f"Dots do not nest: write {child} inside the {parent} section."
        (nearest,) = difflib.get_close_matches(printable(name).lower(), known, n=1, cutoff=0)
        advice = f"The nearest known key is {nearest}."
        homes = [dotted for dotted, key in everywhere.items() if name == key.name or name in key.aliases]
        if len(homes) == 1:
            parent = homes[0].rpartition(".")[0]
            return f"It belongs {f'in {parent}' if parent else 'at the top level'}. {advice}"
        return advice


def _keys_by_spelling(section: type[Section]) -> dict[str, Key]:
    return {spelling: key for key in keys_of(section).values() for spelling in (key.name, *key.aliases)}


def _example(key: Key) -> str:
    if not key.section:
        return '{"name": value}'
    first = next(iter(keys_of(key.section)))
    return '{"enabled": true}' if first == "enabled" else f'{{"{first}": ...}}'
