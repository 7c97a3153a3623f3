"""The C++ extensions: the same kernels, built once per instruction set."""

import functools
import importlib
from types import ModuleType


@functools.cache
def load() -> dict[str, ModuleType]:
    """The extensions that were built and that this CPU can run, by instruction set, fastest first."""
    try:
        portable = importlib.import_module(f"{__name__}._portable")
    except ModuleNotFoundError:
        return {}
    extensions = {}
    # Only the portable one is safe to import before asking.
    for name in portable.instruction_sets().split():
        try:
            extensions[name] = importlib.import_module(f"{__name__}._{name}")
        except ModuleNotFoundError:
            continue  # The compiler did not know this instruction set.
    return extensions
