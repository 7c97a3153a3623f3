"""Recognising and finding the classes of other libraries, without importing them."""

from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def full_name(kind: object) -> str:
    """The dotted name of a class or function, by which it is recognised without importing its library."""
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"


def derives_from(value: object, class_name: str) -> bool:
    """`isinstance`, for a class that is given by its `full_name`."""
    return class_name in map(full_name, type(value).__mro__)


def comes_from(value: object, module_name: str) -> bool:
    """Whether its class, or a base of that, is defined in the given module or package."""
    return any(f"{kind.__module__}.".startswith(f"{module_name}.") for kind in type(value).__mro__)


def subclasses_of(kind: type[T]) -> Iterator[type[T]]:
    """The direct ones and theirs."""
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses_of(subclass)
