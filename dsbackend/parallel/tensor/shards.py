"""Slices of parameters: making them, marking them for the engine, and putting them together again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dsbackend.distributed.mesh import Mesh
from dsbackend.parallel.groups import job_mesh
from dsbackend.sharding.dims import names_in
from dsbackend.sharding.layout import Box, TensorShard
from dsbackend.sharding.spec import ShardingSpec, set_spec, spec_of
from dsbackend.zero.gathered import GatheredParameters


def take(whole: Tensor, shard: TensorShard) -> Tensor:
    local = whole.new_empty(shard.local_shape)
    for part, in_whole in shard.locate(Box.whole(shard.local_shape)):
        local[part.slices()] = whole[in_whole.slices()]
    return local


def put(whole: Tensor, shard: TensorShard, local: Tensor) -> None:
    for part, in_whole in shard.locate(Box.whole(shard.local_shape)):
        whole[in_whole.slices()] = local[part.slices()]


def own_part(whole: Tensor, spec: ShardingSpec, mesh: Mesh) -> Tensor:
    shard = mesh.shard_of(spec)
    return whole if shard is None else take(whole, shard)


def mark(module: nn.Module, name: str, spec: ShardingSpec) -> None:
    """Give one of the module's parameters its spec. The module keeps it too: a deep copy of a parameter forgets."""
    set_spec(module._parameters[name], spec)
    vars(module).setdefault("_ds_sharding_specs", {})[name] = spec


def restore_marks(model: nn.Module) -> None:
    for module in model.modules():
        for name, spec in vars(module).get("_ds_sharding_specs", {}).items():
            param = module._parameters.get(name)
            if param is not None and not hasattr(param, "ds_sharding_spec"):
                set_spec(param, spec)


@contextmanager
def gathered_slices(params: Tensor | Iterable[Tensor]) -> Iterator[None]:
    """Within this context tensor-parallel parameters are whole, at every ZeRO stage. Every rank enters it.

    Edits are kept, and every rank must make the same ones.
    """
    params = list(dict.fromkeys([params] if isinstance(params, Tensor) else params))
    mesh, own = job_mesh(), []
    with GatheredParameters(params, modifier_rank=0):
        for param in params:
            spec = spec_of(param)
            if mesh["tp"].size > 1 and (shard := mesh.shard_of(spec)):
                whole = param.new_zeros(shard.full_shape)
                # Ranks that share a key head have the same shard, and only one of them may add it.
                if not any(mesh[axis].rank for axis in spec.copy_axes(mesh.dims) if "pp" not in names_in(axis)):
                    put(whole, shard, param.data)
                mesh["tp"].all_reduce(whole, "a tensor-parallel weight").wait()
                own.append((param, shard, param.data))
                param.data = whole
        try:
            yield
        finally:
            for param, shard, data in own:
                values, param.data = take(param.data, shard), data
                with torch.no_grad():
                    param.copy_(values)  # Through the parameter, so that the engine notices the edit.
