"""Slices of parameters: making them, marking them for the engine, and putting them together again."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.comm.mesh import Mesh
from dsbackend.comm.transport import Group
from dsbackend.layout import Box, Slice
from dsbackend.parallel.groups import current_mesh
from dsbackend.zero.gathered import GatheredParameters
from dsbackend.zero.policy import Distribution, distribution_of


def part_sizes(total: int, count: int) -> list[int]:
    """Shares that differ by at most one, the larger first."""
    return [total // count + (index < total % count) for index in range(count)]


def slice_of(shape: Sequence[int], dim: int, index: int, count: int, sections: Sequence[int] = ()) -> Slice:
    """Part `index` of `count` along `dim`. A fused weight has several `sections`, each of which is shared out."""
    spans, start = [], 0
    for section in sections or [shape[dim]]:
        sizes = part_sizes(section, count)
        spans.append((start + sum(sizes[:index]), sizes[index]))
        start += section
    return Slice(tuple(shape), dim, tuple(spans))


def take(whole: Tensor, cut: Slice) -> Tensor:
    return torch.cat([whole.narrow(cut.dim, start, size) for start, size in cut.spans], cut.dim)


def put(whole: Tensor, cut: Slice, values: Tensor) -> None:
    for local, in_whole in cut.locate(Box.whole(cut.local_shape)):
        whole[in_whole.slices()] = values[local.slices()]


def sliced(cut: Slice, mesh: Mesh) -> Distribution:
    # Naming the replicas keeps a `zero.Init` that was given no mpu from sharding one slice over the holders of others.
    return Distribution(cut, differs_across_tensor_ranks=True, replicas=mesh.data)


def mark(module: nn.Module, name: str, distribution: Distribution) -> None:
    """Say how one of the module's parameters lies. The module remembers too: a deep copy of a parameter forgets."""
    module._parameters[name].ds_distribution = distribution  # type: ignore[union-attr]
    vars(module).setdefault("_ds_distributions", {})[name] = distribution


def restore_marks(model: nn.Module) -> None:
    for module in model.modules():
        for name, distribution in vars(module).get("_ds_distributions", {}).items():
            param = module._parameters.get(name)
            if param is not None and not hasattr(param, "ds_distribution"):
                param.ds_distribution = distribution  # type: ignore[attr-defined]


def amend(tensor: Tensor, **changes: Any) -> None:
    tensor.ds_distribution = replace(distribution_of(tensor), **changes)  # type: ignore[attr-defined]


@contextmanager
def gathered_slices(params: Tensor | Iterable[Tensor]) -> Iterator[None]:
    """Within this context tensor-parallel parameters are whole, at every ZeRO stage. Every rank enters it.

    Edits are kept, and every rank must make the same ones.
    """
    params = list(dict.fromkeys([params] if isinstance(params, Tensor) else params))
    mesh, own = current_mesh(), []
    with GatheredParameters(params, modifier_rank=0):
        for param in params:
            distribution = distribution_of(param)
            if distribution.slice and mesh.tensor:
                whole = param.new_zeros(distribution.slice.full_shape)
                if _is_first_holder(distribution, mesh.tensor):
                    put(whole, distribution.slice, param.data)
                mesh.tensor.all_reduce(whole, "a tensor-parallel weight").wait()
                own.append((param, distribution.slice, param.data))
                param.data = whole
        try:
            yield
        finally:
            for param, cut, data in own:
                values, param.data = take(param.data, cut), data
                with torch.no_grad():
                    param.copy_(values)  # Through the parameter, so that the engine notices the edit.


def _is_first_holder(distribution: Distribution, tensor_group: Group) -> bool:
    """Among the ranks of `tensor_group` that have this same slice, as those that share a key head do."""
    ranks = set(tensor_group.global_ranks)
    return not any(group.rank for group in distribution.summed_over if set(group.global_ranks) <= ranks)
