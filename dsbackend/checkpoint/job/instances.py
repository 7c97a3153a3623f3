"""Finding objects of user code that a resume depends on, but that the engine is never given."""

import gc
from typing import TypeVar

from dsbackend.patching.classes import subclasses_of

T = TypeVar("T")


def live_instances(cls: type[T]) -> list[T]:
    """Of a class that is written in Python, and its subclasses. It walks the heap, so no step may call it regularly."""
    classes = {cls, *subclasses_of(cls)}
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]
