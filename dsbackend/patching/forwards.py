"""The registry of replaced `forward` methods. Nothing else assigns to the `forward` of a user's module.

Several transforms may change one module, and none should have to know of the others. So a module has at most one
replacement of its class's `forward` and any number of wrappers around that, and they may be added and undone in any
order. The module keeps its class, its parameters and its hooks, and still works with `copy.deepcopy`, `pickle` and
`inspect.signature`. For pickling, give module-level functions or partials of them.
"""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import nn

from dsbackend._torch_private import forward_hooks, has_backward_hooks
from dsbackend.errors import UsageError
from dsbackend.patching.functions import wrap_function

Forward = Callable[..., Any]
Hook = TypeVar("Hook")
_RECORDS = "_ds_forward_records"


class Patch(NamedTuple):
    owner: str  # The feature that made it.
    function: Forward
    is_wrapper: bool


class _Record:
    """One module's patches, composed into `call`.

    Other code may wrap a patched forward. Those patches are then part of its forward, and later ones start another
    record. `index` counts the records before this one.

    Note [The patched forward is a method]: the compiler guards on the identity of any other callable in a module's
    `forward`, and would compile each block of a model anew. For a method it guards on the code. But pickle stores a
    method as a lookup of its name, which would find the class's own forward. So a record, which comes earlier in the
    module's state, installs its method as soon as it is unpickled.
    """

    def __init__(self, module: nn.Module, index: int, foreign: Forward | None, patches: Sequence[Patch]) -> None:
        self.module = module
        self.index = index
        self.foreign = foreign  # What other code had assigned to `forward` before the first patch.
        self.patches = tuple(patches)
        self.call: Forward = foreign or functools.partial(_class_forward, module)
        for patch in patches:
            self.call = functools.partial(patch.function, self.call if patch.is_wrapper else module)

    def install(self) -> None:
        vars(self.module)["forward"] = MethodType(_forward_like(type(self.module).forward, self.index), self.module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.install()


def replace_forward(module: nn.Module, owner: str, function: Forward) -> None:
    """Run `function(module, *args, **kwargs)` in place of the class's `forward`, beneath any wrappers."""
    if not can_replace_forward(module, owner):
        raise UsageError(f"The forward of this {type(module).__name__} is already replaced, so {owner} cannot do so.")
    wrappers = [patch for patch in _record_of(module).patches if patch.is_wrapper]
    _install(module, [Patch(owner, function, is_wrapper=False), *wrappers])


def wrap_forward(module: nn.Module, owner: str, function: Forward) -> None:
    """Run `function(inner, *args, **kwargs)`, where `inner` is the forward that the module would otherwise have."""
    _install(module, [*_record_of(module).patches, Patch(owner, function, is_wrapper=True)])


def can_replace_forward(module: nn.Module, owner: str) -> bool:
    """Whether a replacement by `owner` would discard nobody else's."""
    record = _record_of(module)
    return record.foreign is None and all(patch.is_wrapper or patch.owner == owner for patch in record.patches)


def foreign_forward(module: nn.Module) -> Forward | None:
    """What code outside this library has assigned to the module's `forward`."""
    return _record_of(module).foreign


def list_patches(model: nn.Module) -> dict[str, list[str]]:
    """The owners of each patched module's patches, innermost first, by the module's name."""
    owners = {name: [patch.owner for patch in _record_of(module).patches] for name, module in model.named_modules()}
    return {name: found for name, found in owners.items() if found}


def undo_patches(model: nn.Module, owner: str) -> None:
    """Remove `owner`'s patches from every module, and keep all others."""
    for module in model.modules():
        patches = _record_of(module).patches
        if any(patch.owner == owner for patch in patches):
            _install(module, [patch for patch in patches if patch.owner != owner])


def forget_patches(module: nn.Module) -> None:
    """Give a shallow copy of a module its class's `forward`. The one that it inherited would call the original."""
    vars(module).pop("forward", None)
    vars(module).pop(_RECORDS, None)


def skippable_hook(hook: Hook) -> Hook:
    """Mark one of our hook functions or classes as changing no value, so that a faster path may go round it."""
    hook.ds_is_skippable = True  # type: ignore[attr-defined]
    return hook


def is_skippable(hook: object) -> bool:
    return getattr(hook, "ds_is_skippable", False)


def can_bypass(module: nn.Module, skip_marked_hooks: bool = False) -> bool:
    """Whether a kernel may do a module's work without calling it, because no patch and no hook would be missed."""
    if "forward" in module.__dict__ or has_backward_hooks(module):
        return False
    hooks = forward_hooks(module)
    return all(skip_marked_hooks and is_skippable(hook) for hook in hooks)


def _record_of(module: nn.Module) -> _Record:
    forward = vars(module).get("forward")
    records = vars(module).get(_RECORDS, ())
    function = getattr(forward, "__func__", None)
    if records and getattr(function, "__code__", None) is _forward_like(nn.Module.forward, 0).__code__:
        return records[function.record_index]  # type: ignore[union-attr]
    return _Record(module, len(records), forward, ())


def _install(module: nn.Module, patches: Sequence[Patch]) -> None:
    old = _record_of(module)
    records = vars(module).get(_RECORDS, ())[: old.index]
    forget_patches(module)
    if patches:
        records += (_Record(module, old.index, old.foreign, patches),)
    if records:
        vars(module)[_RECORDS] = records
    if patches:
        records[-1].install()
        for name in ("set_use_kernels", "reset_kernels"):
            wrap_function(f"transformers.modeling_utils:PreTrainedModel.{name}", _keeping_patches)
    elif old.foreign:
        module.forward = old.foreign


def _keeping_patches(choose_kernels: Forward, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """With the `kernels` package, `train()` and `eval()` overwrite or remove the `forward` of norms and other layers.

    What they leave there goes beneath the patches.
    """
    patched = [record for record in map(_record_of, model.modules()) if record.patches]
    try:
        return choose_kernels(model, *args, **kwargs)
    finally:
        for record in patched:
            if _record_of(record.module) is not record:
                vars(record.module)[_RECORDS] = vars(record.module)[_RECORDS][: record.index]
                _install(record.module, record.patches)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


@functools.cache
def _forward_like(original: Forward, index: int) -> Forward:
    """A function with the signature of `original` that runs a record. See Note [The patched forward is a method]."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._ds_forward_records[index].call(*args, **kwargs)

    vars(forward)["record_index"] = index
    return functools.update_wrapper(forward, original, assigned=("__doc__",), updated=())
