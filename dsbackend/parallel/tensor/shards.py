"""Tensor-parallel shards of parameters: cutting them, recording their specs, and gathering them again."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from dsbackend._torch_private import own_parameters
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.parallel.groups import job_mesh
from dsbackend.sharding.layout import Box, TensorShard
from dsbackend.sharding.spec import ShardingSpec, set_spec, spec_of
from dsbackend.zero.gathered import GatheredParameters

_SPECS = "_ds_sharding_specs"
_RANKS = "_ds_tensor_parallel_ranks"


def take(full: Tensor, shard: TensorShard) -> Tensor:
    local = full.new_empty(shard.local_shape)
    for in_local, in_full in shard.locate(Box.full(shard.local_shape)):
        local[in_local.slices()] = full[in_full.slices()]
    return local


def put(full: Tensor, shard: TensorShard, local: Tensor) -> None:
    for in_local, in_full in shard.locate(Box.full(shard.local_shape)):
        full[in_full.slices()] = local[in_local.slices()]


def local_shard(full: Tensor, spec: ShardingSpec, mesh: Mesh) -> Tensor:
    shard = mesh.shard_of(spec)
    return full if shard is None else take(full, shard)


def record_spec(module: nn.Module, name: str, spec: ShardingSpec) -> None:
    """Give one of the module's parameters its spec. The module keeps it too, since a parameter's deep copy loses it."""
    set_spec(own_parameters(module)[name], spec)
    vars(own_parameters(module)[name]).update(gather_params=_gather_params, _tp_partition=_partition_params)
    vars(module).setdefault(_SPECS, {})[name] = spec


def restore_specs(model: nn.Module) -> None:
    for module in model.modules():
        for name, spec in vars(module).get(_SPECS, {}).items():
            param = own_parameters(module).get(name)
            if param is not None and not hasattr(param, "ds_sharding_spec"):
                set_spec(param, spec)


def record_ranks(module: nn.Module, group: Group) -> None:
    """Record the group over which we have sharded the module, so that no engine runs it on another."""
    vars(module)[_RANKS] = group.global_ranks


def ranks_sharded_over(model: nn.Module) -> list[int] | None:
    """The ranks of the model's parallel layers, hand-written or automatic. None if it has none."""
    return next((vars(module)[_RANKS] for module in model.modules() if _RANKS in vars(module)), None)


@contextmanager
def gathered_slices(params: Tensor | Iterable[Tensor]) -> Iterator[None]:
    """Give tensor- and expert-parallel parameters their full values within this context, at any ZeRO stage.

    Every rank enters it. Edits are kept, and every rank must make the same ones.

    Args:
        params: One parameter or several. Those that are not sharded are left as they are.
    """
    params = list(dict.fromkeys([params] if isinstance(params, Tensor) else params))
    mesh = job_mesh()
    gathered = []
    with GatheredParameters(params, modifier_rank=0):
        for param in params:
            spec = spec_of(param)
            if (shard := mesh.shard_of(spec)) and shard.local_shape != shard.full_shape:
                full = param.new_zeros(shard.full_shape)
                put(full, shard, param.data)
                for axis in spec.shards:
                    mesh[axis].all_reduce(full, "a sharded weight").wait()
                gathered.append((param, shard, param.data))
                param.data = full
        try:
            yield
        finally:
            for param, shard, local in gathered:
                edited = take(param.data, shard)
                param.data = local
                with torch.no_grad():
                    param.copy_(edited)  # The engine notices an edit that is made through the parameter.


def _gather_params(params: Iterable[Tensor | None]) -> None:
    """DeepSpeed's `param.gather_params(params)`: enter `gathered_slices` until `param._tp_partition(params)`."""
    for param in params:
        if param is not None and "_ds_gathered_slices" not in vars(param):
            stack = ExitStack()
            stack.enter_context(gathered_slices(param))
            vars(param)["_ds_gathered_slices"] = stack


def _partition_params(params: Iterable[Tensor | None]) -> None:
    for param in params:
        if param is not None and (stack := vars(param).pop("_ds_gathered_slices", None)):
            stack.close()
