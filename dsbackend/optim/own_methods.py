"""An optimizer's own methods that change the weights or its state, such as a schedule-free `eval` or SAM's two steps.

They must see what its `step` sees (Note [Masters as parameters]), which takes every rank. A method that only reads may
be called on one rank, and must start no collective. Their code tells the two kinds apart before either has run.
"""

import dis
import inspect
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from dsbackend.optim.nested import distinct_groups, nested_optimizers


class OwnMethod(NamedTuple):
    optimizer: Optimizer
    name: str
    uses_gradients: bool
    reads_groups: bool  # Whether it finds the parameters in `group["params"]`.


def writing_methods(optimizer: Optimizer) -> Iterator[OwnMethod]:
    """Those of the optimizer and the ones within it, less the methods of every optimizer and their private helpers."""
    parts = list(nested_optimizers(optimizer).values())
    standard = [name for name in _own_functions(parts) if hasattr(Optimizer, name)]
    helpers = {name for each in standard for name in _names_in(_reached_code(parts, each)) if name.startswith("_")}
    for part in parts:
        for name in [name for name in _own_functions([part]) if name not in standard and name not in helpers]:
            codes = _reached_code(parts, name)
            names = _names_in(codes)
            if not name.startswith("__") and ("step" in names or any(map(_writes, codes))):
                reads_groups = any("params" in code.co_consts for code in codes)
                yield OwnMethod(part, name, bool(names & {"grad", "step", "zero_grad"}), reads_groups)


def has_gradient_methods(optimizer: Optimizer) -> bool:
    """Whether it computes with the gradients anywhere outside `step`, where a trial of its steps would not show it."""
    parts = list(nested_optimizers(optimizer).values())
    in_step = _names_in(_reached_code(parts, "step"))
    outside = (method.name for method in writing_methods(optimizer) if method.name not in in_step)
    return any("grad" in _names_in(_reached_code(parts, name)) for name in outside)


@contextmanager
def on_first_use_of_groups(optimizer: Optimizer, callback: Callable[[], object]) -> Iterator[None]:
    """Call back just before any `group["params"]` is first read. The Trainer calls `train()` in every step, in vain."""
    groups = distinct_groups(nested_optimizers(optimizer).values())
    hidden = [group["params"] for group in groups]

    def restore() -> None:
        for group in reversed(groups[: len(hidden)]):
            group["params"] = hidden.pop()

    def read(group: dict[str, Any]) -> list[Tensor]:
        if hidden:
            restore()
            callback()
        return group["params"]

    for group in groups:
        group["params"] = _WatchedList(read, group)
    try:
        yield
    finally:
        restore()


class _WatchedList(UserList[Tensor]):
    def __init__(self, read: Callable[[dict[str, Any]], list[Tensor]], group: dict[str, Any]) -> None:
        self._read = read
        self._group = group

    @property
    def data(self) -> list[Tensor]:  # type: ignore[override]
        return self._read(self._group)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


def _own_functions(parts: Iterable[Optimizer]) -> dict[str, list[CodeType]]:
    """The code of the methods that neither torch nor we have written, by name."""
    found: dict[str, list[CodeType]] = {}
    for kind in {kind: None for part in parts for kind in type(part).__mro__}:
        if kind.__module__.partition(".")[0] not in ("torch", "dsbackend", "builtins"):
            for name, member in vars(kind).items():
                if inspect.isfunction(function := inspect.unwrap(getattr(member, "__func__", member))):
                    found.setdefault(name, []).extend(_with_inner_code(function.__code__))
    return found


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _reached_code(parts: Sequence[Optimizer], name: str) -> list[CodeType]:
    """A method's code, and that of the own methods that it names, directly or not."""
    functions = _own_functions(parts)
    codes = functions.pop(name, [])
    for code in codes:  # The list grows meanwhile.
        codes += [more for other in code.co_names if not hasattr(Optimizer, other) for more in functions.pop(other, ())]
    return codes


def _names_in(codes: Iterable[CodeType]) -> set[str]:
    return {name for code in codes for name in code.co_names}


def _writes(code: CodeType) -> bool:
    """Whether it changes a tensor in place, or makes a new one like it."""
    for name in code.co_names:
        is_in_place = name.endswith("_") and not name.endswith("__") and hasattr(Tensor, name.removeprefix("_foreach_"))
        if is_in_place or name.endswith("_like") or name == "clone":
            return True
    looped, augmented = set(), set()
    for before, instruction in pairwise(dis.get_instructions(code)):
        if instruction.opname == "STORE_ATTR" and instruction.argval in ("data", "grad"):
            return True
        if instruction.opname.startswith("STORE_FAST"):
            target = instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval
            if before.opname in ("FOR_ITER", "UNPACK_SEQUENCE"):
                looped.add(target)
            elif before.opname.startswith("INPLACE_") or (before.opname == "BINARY_OP" and "=" in before.argrepr):
                augmented.add(target)
    return bool(looped & augmented)  # As in `for param in params: param += offset`.
