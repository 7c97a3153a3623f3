"""Finding objects of user code that a resume depends on, but that the engine is never given."""

import gc
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def live_instances(cls: type[T]) -> list[T]:
    """Of a class that is written in Python, and its subclasses. It walks the heap, so no step may call it regularly."""
    classes = set(_with_subclasses(cls))
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def _with_subclasses(cls: type[T]) -> Iterator[type[T]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)
