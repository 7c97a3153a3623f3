"""The config as a JSON Schema, for completion and checks in editors."""

from typing import Any

from pydantic import TypeAdapter

from dsbackend.config.absent import Feature
from dsbackend.config.root import Config
from dsbackend.config.section import Key, Section, Status, keys_of
from dsbackend.config.values import AUTO

_STATUS_WORDS = {Status.HONOURED: "", Status.TUNING: "No effect. ", Status.REFUSED: "Refused when switched on. "}


def json_schema() -> dict[str, Any]:
    """Describe configs in their usual spelling. `load_config` reads more, such as numbers in quotes."""
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "dsbackend config", **_section(Config)}


def _section(section: type[Section]) -> dict[str, Any]:
    properties = {}
    for key in keys_of(section).values():
        properties[key.name] = _key(section, key)
        properties.update(dict.fromkeys(key.aliases, properties[key.name]))
    for name, (path, meaning) in section.old_switches.items():
        properties[name] = {"type": "boolean", "description": f'Old spelling of {".".join(path)} "{meaning}".'}
    return {"type": "object", "properties": properties, "additionalProperties": not section.strict}


def _key(section: type[Section], key: Key) -> dict[str, Any]:
    schema: dict[str, Any] = {"description": _STATUS_WORDS[key.status] + key.description}
    if key.section:
        forms = [_section(key.section)]
    elif isinstance(key.default, Feature):
        forms = [{"type": ["object", "boolean"]}]
    else:
        forms = [TypeAdapter(section.model_fields[key.name].rebuild_annotation()).json_schema()]
        schema["default"] = key.default
    if key.name == "zero_optimization":
        forms.append({"type": "boolean"})
    return {**schema, "anyOf": [*forms, {"enum": [AUTO, None]}]}
