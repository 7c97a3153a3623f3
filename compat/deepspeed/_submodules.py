"""DeepSpeed imports all its modules at once, so programs reach them as attributes. Ours load on first use."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def submodule(package: str, name: str) -> ModuleType:
    if name.startswith("__") or find_spec(f"{package}.{name}") is None:
        raise AttributeError(f"{package}.{name} is not part of dsbackend, which stands in for DeepSpeed here.")
    return import_module(f"{package}.{name}")
