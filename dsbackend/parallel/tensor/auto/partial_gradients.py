"""Full gradients for `torch.autograd.grad` and for tensor hooks, where each rank computes only a term of one.

Such terms, as of a norm's weight in a block that runs on shards, are summed once in a step. That is too late for code
that takes the gradient from autograd, so a backward that has any sums them as they arrive.
"""

import traceback
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from dsbackend._torch_private import (
    compiler_disabled,
    current_autograd_node,
    current_graph_task_id,
    will_engine_execute_node,
)
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.patching.forwards import is_skippable, skippable_hook
from dsbackend.patching.transformers import is_pretrained_model
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.tensor_hooks import register_even_if_frozen

_IS_OURS = "_ds_sums_terms"


def sum_for_user_code(model: nn.Module, group: Group) -> None:
    """The hooks are added in the first forward, because a parameter loses any when it leaves the meta device."""

    @skippable_hook
    @compiler_disabled
    def install(_module: nn.Module, _args: object) -> None:
        for handle in handles:
            handle.remove()
        _Terms([p for p in model.parameters() if "tp" in spec_of(p).partial_axes and p.is_floating_point()], group)

    entries = {model, *filter(is_pretrained_model, model.modules())}
    handles = [module.register_forward_pre_hook(install) for module in entries]


class _Terms:
    def __init__(self, params: list[nn.Parameter], group: Group) -> None:
        self._group = group
        self._handles: list[RemovableHandle] = []
        self._backward_id = -1
        self._hooked = 0  # A bit for each parameter that has a user's hook on any rank.
        for param in params:
            # It is not skippable, so a pipeline defers none of these gradients on any rank.
            hook = partial(self._on_term, len(self._handles))
            vars(hook).update({_IS_OURS: True, "__torch_unserializable__": True})
            self._handles.append(register_even_if_frozen(param, param.register_hook, hook))
            _put_first(self._handles[-1])

    def _on_term(self, index: int, term: Tensor | None) -> Tensor | None:
        if term is None:
            return None
        node = current_autograd_node()
        if _is_returned(node):
            # A hand-written checkpoint passes its results on to the outer backward, which brings them here again.
            return None if _is_in_custom_backward() else collectives.sum_over(term, self._group)
        if not self._is_hooked(index):
            return None

        def back_to_a_term(grads: tuple[Tensor, ...]) -> tuple[Tensor]:
            handle.remove()
            return (grads[0] / self._group.size,)

        handle = node.register_prehook(back_to_a_term)  # It runs after all hooks on the tensor.
        return collectives.sum_over(term, self._group)

    def _is_hooked(self, index: int) -> bool:
        """The ranks agree once in a backward, on the host. Hooks for logging are often on only one."""
        if self._backward_id != current_graph_task_id():
            self._backward_id = current_graph_task_id()
            own = sum(_has_other_hooks(handle) << number for number, handle in enumerate(self._handles))
            self._hooked = control.all_reduce_flags(self._group, own, len(self._handles), "the search for hooks")
        return bool(self._hooked >> index & 1)


def _hooks_beside(handle: RemovableHandle) -> dict[int, Any]:
    return {key: hook for key, hook in (handle.hooks_dict_ref() or {}).items() if key != handle.id}


def _has_other_hooks(handle: RemovableHandle) -> bool:
    return not all(map(is_skippable, _hooks_beside(handle).values()))


def _put_first(handle: RemovableHandle) -> None:
    """Autograd goes by the order of insertion. An earlier engine's hook is dropped."""
    hooks = handle.hooks_dict_ref()
    assert hooks is not None
    for key, hook in _hooks_beside(handle).items():
        del hooks[key]
        if not hasattr(hook, _IS_OURS):
            hooks[key] = hook


def _is_returned(accumulator: Node) -> bool:
    """Whether `torch.autograd.grad` is taking this leaf's gradient. torch refuses the question in just that case."""
    try:
        return not will_engine_execute_node(accumulator)
    except RuntimeError:
        return True


def _is_in_custom_backward() -> bool:
    return any(frame.f_code is BackwardCFunction.apply.__code__ for frame, _ in traceback.walk_stack(None))
