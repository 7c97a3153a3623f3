"""How names under `deepspeed` are found, and what user code is told about those that dsbackend lacks.

DeepSpeed imports all its modules at once, so user code reaches them as attributes. Ours load on first use.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

_LACKING = (
    "dsbackend, which stands in for DeepSpeed here, does not have {}. Its docs/migration.md lists what it leaves out; "
    "for those parts, run the program on DeepSpeed itself."
)
_BADAM = " BAdam needs it to rebuild the internals of DeepSpeed's stage 3 optimizer, and so cannot run on dsbackend."


def submodule(package: str, name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("__") or find_spec(f"{package}.{name}") is None:
        raise AttributeError(_LACKING.format(f"{package}.{name}"))
    return import_module(f"{package}.{name}")


class Finder:
    """Finds what is under `deepspeed` as Python would. Only the errors differ."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("deepspeed."):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        # A probe with `importlib.util.find_spec` comes here too, and must get None.
        if spec is None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            # With `name=`, a `from` import would replace this error by its own.
            raise ModuleNotFoundError(_LACKING.format(name) + (_BADAM if "badam.block_optim" in sys.modules else ""))
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(submodule, module.__name__)
        # `from module import missing` discards what `__getattr__` raises, but asks the finder if there is a path.
        vars(module).setdefault("__path__", [])
        super().exec_module(module)
