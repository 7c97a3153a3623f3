"""`zero.Init` with `expert_parallel`: a rank builds and initializes only its own experts."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from dsbackend.device.current import fork_generators
from dsbackend.device.pages import release_free_heap
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.distributed.mpu_adapter import mesh_of
from dsbackend.patching import expert_loading
from dsbackend.patching.experts import has_experts_interface, stacked_parameters
from dsbackend.patching.transformers import is_pretrained_model
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.experts import (
    BY_EXPERT,
    check_expert_degree,
    expert_axis,
    keep_own_experts,
    mark_own_experts,
    own_position,
    record_position,
)
from dsbackend.zero.gathered import GatheredParameters


class OwnExperts:
    """One `Init`'s handling of the modules that have the experts interface."""

    def __init__(self, degree: int, mpu: Any, device: torch.device) -> None:
        self._axis = expert_axis(degree)
        self._mpu = mpu
        self._device = device

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh.data_parallel(self._device) if self._mpu is None else mesh_of(self._mpu, self._device)

    @property
    def holders(self) -> Group:
        """The ranks with this rank's experts."""
        return self._mesh[self._axis.outer]

    def constructing(self, module: nn.Module) -> AbstractContextManager[object]:
        """The context for a module's constructor."""
        if not has_experts_interface(module):
            return nullcontext()
        return _SmallerStacks(self._axis.run, self._mesh.dims.size(self._axis.parent))

    def cut(self, modules: Iterable[nn.Module]) -> None:
        """Give the experts among `modules` their specs, and cut what was not built small."""
        for experts in filter(has_experts_interface, modules):
            num_experts = vars(experts)["num_experts"]
            params = stacked_parameters(experts).values()
            for param in (param for param in params if not spec_of(param).expert_axis):
                check_expert_degree(self._axis.run, num_experts, self._mesh.dims.size(self._axis.parent))
                if full_shape(param)[0] == num_experts:
                    keep_own_experts(param, BY_EXPERT, self._axis, self._mesh)
                else:
                    mark_own_experts(param, BY_EXPERT, self._axis)
                record_position(experts, self._mesh[self._axis])


class _SmallerStacks(TorchFunctionMode):
    """Makes each stack of matrices that a constructor allocates with only one rank's share of the experts."""

    def __init__(self, degree: int, num_ranks: int) -> None:
        super().__init__()
        self._degree = degree
        self._num_ranks = num_ranks

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shape = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        if function in (torch.empty, torch.zeros) and len(shape) == 3:
            check_expert_degree(self._degree, shape[0], self._num_ranks)
            args = ((shape[0] // self._degree, *shape[1:]),)
        return function(*args, **(kwargs or {}))


@contextmanager
def initializing_own_experts(model: nn.Module) -> Iterator[None]:
    """Keep transformers' initializers off the experts meanwhile. Then each rank runs them, with a seed of its own."""
    pending = []
    for owner, parent, experts in _spread_experts(model, model):
        params = [param for param in stacked_parameters(experts).values() if not expert_loading.is_initialized(param)]
        if params and not expert_loading.is_initialized(experts):
            pending.append((owner, parent, experts, params))
    with expert_loading.taken_as_initialized(param for *_, params in pending for param in params):
        yield
    for owner, parent, experts, params in pending:
        with torch.no_grad(), GatheredParameters(params, modifier_rank=0), _own_seed(params[0].device):
            expert_loading.initialize_experts(owner, parent, experts, params)
        release_free_heap()


def _spread_experts(module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, nn.Module, nn.Module]]:
    """Each module whose experts `Init` has spread, after the innermost transformers model around it and its parent."""
    for child in module.children():
        if has_experts_interface(child) and own_position(child) is not None:
            yield owner, module, child
        else:
            yield from _spread_experts(child, child if is_pretrained_model(child) else owner)


@contextmanager
def _own_seed(device: torch.device) -> Iterator[None]:
    """Ranks usually share a seed, with which they would all draw the same experts."""
    seed = int(torch.randint(1 << 31, (), device="cpu")) + dist.get_rank()
    with fork_generators(device):
        torch.manual_seed(seed)
        yield
