"""The hooks and watchers that stage 3 attaches to each module. A copy or a pickle of the module has none of them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from dsbackend._torch_private import call_override, default_call, set_call_override
from dsbackend.log import logger
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.module_hooks import Handle, ModuleHook, Undo, watch_parameters
from dsbackend.zero.packed import with_scales
from dsbackend.zero.partitioned import Partitioned
from dsbackend.zero.stage3.residency import FORWARD, Unit
from dsbackend.zero.stage3.runtime import ShardedRuntime


class HookedModule(NamedTuple):
    """A module that contains a sharded parameter, and whose calls are therefore hooked."""

    name: str
    unit: Unit | None  # The unit that it is, or lies in.
    shared: tuple[Unit, ...]  # The root unit, if the module contains any of its parameters.


class CallHooks(Protocol):
    """What the patches call."""

    runtime: ShardedRuntime

    def enter(self, hooked: HookedModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None: ...

    def leave(self, output: Any) -> Any: ...

    def on_read(self, param: Tensor) -> None: ...


def install_patches(model: nn.Module, units: Mapping[nn.Module | None, Unit], hooks: CallHooks) -> list[Handle]:
    """Patch every module that contains a sharded parameter or a unit."""
    handles: list[Handle] = []
    contents: dict[nn.Module, set[Unit]] = {}
    root = units[None]

    def visit(module: nn.Module, name: str, outer: Unit | None) -> set[Unit]:
        if module in contents:
            return contents[module]
        unit = outer or units.get(module)
        slots = [slot for param in module.parameters(recurse=False) if (slot := sharded_slot_of(param))]
        found = contents[module] = {hooks.runtime.unit_of[slot.bucket] for slot in slots}
        if unit and not outer and unit.gradients:  # It may have only persistent parameters, to reduce in its turn.
            found.add(unit)
        for child_name, child in module.named_children():
            found |= visit(child, f"{name}.{child_name}", unit)
        if slots:
            handles.extend(_watch_parameters(module, hooks))
        handles.extend(_watch_lists(module, hooks, own=unit or root))
        if found or module is model:
            hooked = HookedModule(name, unit, (root,) if root in found else ())
            handles.extend(_wrap_call(module, hooked, hooks) if outer else _hook(module, hooked, hooks))
        return found

    visit(model, type(model).__name__, None)
    handles.append(model.register_state_dict_post_hook(ModuleHook(_PartitionedStateWarning())))
    model.ds_external_parameters = _no_parameters  # type: ignore[assignment]
    return handles


def _hook(module: nn.Module, hooked: HookedModule, hooks: CallHooks) -> list[Handle]:
    # These run first and last, so that the user's own hooks see gathered weights.
    before = ModuleHook(lambda _, args, kwargs: hooks.enter(hooked, args, kwargs))
    after = ModuleHook(lambda _, args, output: hooks.leave(output))
    return [
        module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        module.register_forward_hook(after, always_call=True),
    ]


def _wrap_call(module: Any, hooked: HookedModule, hooks: CallHooks) -> list[Handle]:
    """Watch a module within a unit, for the rare call that does not come through the unit's own module.

    Forward hooks would slow every call of every layer. So this replaces the function that `Module.__call__` looks up
    first, which a copy of the module also leaves out.
    """
    unit = hooked.unit
    previous = call_override(module)
    inner = previous or default_call(module)
    assert unit is not None

    def call(*args: Any, **kwargs: Any) -> Any:
        # The usual answers come first, and the compiler must not get as far as the unit's state.
        if is_dynamo_compiling() or unit.uses & FORWARD:
            return inner(*args, **kwargs)
        if is_compiling() or (unit.is_unsharded and hooks.runtime.in_pass):
            return inner(*args, **kwargs)
        try:
            args, kwargs = hooks.enter(hooked, args, kwargs) or (args, kwargs)
            output = inner(*args, **kwargs)
        except BaseException:
            hooks.leave(None)
            raise
        marked = hooks.leave(output)
        return output if marked is None else marked

    set_call_override(module, call)
    return [Undo(partial(set_call_override, module, previous))]


def _watch_parameters(module: nn.Module, hooks: CallHooks) -> list[Handle]:
    """Reading `module.weight` during a pass gathers it, whoever reads it."""
    return [
        watch_parameters(module, Partitioned, hooks.on_read),
        module.register_load_state_dict_pre_hook(ModuleHook(_refuse_partitioned_load)),
        module.register_state_dict_post_hook(ModuleHook(_fill_in_consolidated)),
    ]


class _WatchedList(list[Any]):
    """A list of other units' parameters. Models keep one to use a parameter without registering it twice."""

    on_read: Callable[[Tensor], None]

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        for item in found if isinstance(index, slice) else [found]:
            if isinstance(item, Partitioned):
                self.on_read(item)
        return found

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return list, (self.copy(),)


def _watch_lists(module: nn.Module, hooks: CallHooks, own: Unit) -> Iterator[Undo]:
    for name, items in list(vars(module).items()):
        params = [item for item in items if isinstance(item, nn.Parameter)] if type(items) is list else []
        slots = filter(None, map(sharded_slot_of, params))
        if any(hooks.runtime.unit_of.get(slot.bucket, own) is not own for slot in slots):
            watched = vars(module)[name] = _WatchedList(items)
            watched.on_read = hooks.on_read
            yield Undo(partial(_unwatch_list, module, name))


def _unwatch_list(module: nn.Module, name: str) -> None:
    if isinstance(items := vars(module).get(name), _WatchedList):
        vars(module)[name] = items.copy()


@torch.no_grad()
def _refuse_partitioned_load(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Let the guard raise its error. torch would only report that the sizes differ."""
    for name, param in module.named_parameters(recurse=False):
        if isinstance(param, Partitioned) and prefix + name in state:
            param.copy_(state[prefix + name])


class _PartitionedStateWarning:
    """Says once why a `state_dict` has empty shapes. Using its values raises, but reading its keys is harmless."""

    def __init__(self) -> None:
        self._has_warned = torch.distributed.get_rank() > 0

    def __call__(self, _model: nn.Module, state: Mapping[str, Any], *_: Any) -> None:
        # With `keep_vars` the caller gets the parameters themselves, and can gather them.
        if not self._has_warned and any(type(value) is Partitioned for value in state.values()):
            self._has_warned = True
            logger.warning(
                "state_dict() of a ZeRO stage 3 model holds no values, because its parameters are partitioned. For "
                "full weights call engine.save_16bit_model(), or call it under deepspeed.zero.GatheredParameters."
            )


def _fill_in_consolidated(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Put full values into a state dict, for the partitioned parameters that have them on this rank.

    Note [Consolidated weights]: the Trainer has all ranks consolidate the weights, and then has rank 0 save them. Some
    subclasses ignore the result and save the `state_dict()` of a module, when no other rank is there to gather. So for
    as long as the caller keeps the consolidated weights and the parameters do not change, `state_dict()` gives those.
    """
    for name, param in with_scales(module.named_parameters(recurse=False, remove_duplicate=False)):
        entry = state.get(prefix + name)
        if isinstance(entry, Partitioned) and entry is not param and (slot := sharded_slot_of(param)):
            reference = slot.bucket.consolidated.get(slot.position)
            if reference and (values := reference()) is not None:
                state[prefix + name] = values.detach()


def _no_parameters() -> Iterator[tuple[str, nn.Parameter]]:
    """A module's external parameters are gathered without being registered, so there are none to list."""
    return iter(())
