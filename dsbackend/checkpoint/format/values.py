"""Python values as strict JSON, and back, without losing their types.

A value that JSON lacks becomes an object with one key that starts with "$", such as {"$tuple": [0.9, 0.999]}.
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

_COLLECTIONS: dict[str, type] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"$dict": dict, "$ordered_dict": OrderedDict, "$counter": Counter}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}


def _refuse(value: Any, *_: Any) -> Any:
    raise TypeError(f"{value!r} has no JSON form")


def encode(value: Any, other: Callable[[Any], Any] = _refuse) -> Any:
    """`other` encodes whatever is not built in. Subclasses count as not built in, so that they keep their class."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind is list:
        return [encode(item, other) for item in value]
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encode(item, other) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        return {_TAGS[kind]: [[encode(key, other), encode(item, other)] for key, item in value.items()]}
    if kind in _COLLECTIONS.values():
        return {_TAGS[kind]: [encode(item, other) for item in value]}
    return other(value)


def decode(tree: Any, other: Callable[[str, Any], Any] = _refuse) -> Any:
    """`other` is given the tags that the encoder's `other` made, each with its content."""
    if isinstance(tree, list):
        return [decode(item, other) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), "")
    if not tag.startswith("$"):
        return {key: decode(item, other) for key, item in tree.items()}
    if tag == "$float":
        return float(tree[tag])
    if tag == "$bytes":
        return base64.b64decode(tree[tag])
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(tree[tag], other))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(tree[tag], other)))
    return other(tag, tree[tag])


def plain(settings: dict[str, Any]) -> dict[str, Any]:
    """The entries that the manifest can hold, with tensors and NumPy scalars turned into numbers.

    What is left out, such as a function in a parameter group, is something that the job's code makes anew.
    """
    kept = {}
    for key, value in settings.items():
        try:
            kept[key] = decode(encode(value, lambda leaf: encode(leaf.item())))
        except (AttributeError, TypeError, ValueError, RuntimeError):
            continue
    return kept
