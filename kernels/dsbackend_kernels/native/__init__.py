"""The C++ extensions: the same kernels, built once per instruction set."""

import functools
import importlib
import warnings
from types import ModuleType


@functools.cache
def load() -> dict[str, ModuleType]:
    """The extensions that were built and that this CPU can run, by instruction set, fastest first."""
    try:
        portable = importlib.import_module(f"{__name__}._portable")
    except ModuleNotFoundError:
        return {}
    except ImportError as error:  # Built on another system, or against a newer C++ library.
        warnings.warn(f"dsbackend's C++ kernels do not load, so slower ones run. Reinstall it. {error}", stacklevel=1)
        return {}
    extensions = {}
    # Only the portable one is safe to import before asking.
    for name in portable.instruction_sets().split():
        try:
            extensions[name] = importlib.import_module(f"{__name__}._{name}")
        except ModuleNotFoundError:
            continue  # The compiler did not know this instruction set.
    return extensions
