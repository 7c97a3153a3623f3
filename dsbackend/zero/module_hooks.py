"""Watching a module's calls and the reads of its parameters, in ways that its copies leave out."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dsbackend._torch_private import compiler_disabled, own_parameters, set_own_parameters
from dsbackend.patching.forwards import skippable_hook


class Undo(NamedTuple):
    remove: Callable[[], object]


Handle = RemovableHandle | Undo


@skippable_hook
class ModuleHook:
    """A module hook whose copies do nothing.

    `block.compile()` compiles each function that `Module.__call__` calls, hooks included. So the hook itself is marked
    to be left out: the compiler would fail with `fullgraph` on reaching a marked function within it.
    """

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    @compiler_disabled
    def __call__(self, _module: nn.Module, *args: Any) -> Any:
        return self._function(_module, *args) if self._function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHook, ()


class _WatchedParameters(OrderedDict[str, Any]):
    """A module's `_parameters`."""

    guard: type[Tensor]
    on_read: Callable[[Tensor], None]

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        if isinstance(param, self.guard):
            self.on_read(param)
        return param

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def watch_parameters(module: nn.Module, guard: type[Tensor], on_read: Callable[[Tensor], None]) -> Undo:
    """Call `on_read` before an attribute such as `module.weight` gives a parameter of the class `guard`."""
    watched = _WatchedParameters(own_parameters(module))
    watched.guard = guard
    watched.on_read = on_read
    set_own_parameters(module, watched)
    return Undo(lambda: set_own_parameters(module, dict(own_parameters(module).items())))
