"""The collectives on activations as operators, which a compiled graph can hold.

Note [Compiling collectives]: the compiler cannot trace a `Group`, so a compiled graph calls a custom operator that
names its group by a string. An operator costs more to call than an autograd function and may not return its input, so
eager code uses an autograd function. Both run the same functions of `collectives.py`. A group that has not been given
to `make_traceable` breaks the graph.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dsbackend.distributed.group import Group
from dsbackend.parallel.collectives import contiguous_copy, resized_shape, run_all_to_all, run_operation, shard_size

_traceable_groups: WeakKeyDictionary[Group, str] = WeakKeyDictionary()


def make_traceable(group: Group) -> Group:
    """Let compiled graphs hold this group's collectives, and return it. See Note [Compiling collectives]."""
    # Groups over one process group get one name, so that blocks which each made their own still share a graph.
    _traceable_groups[group] = vars(group)["traced_name"] = group.process_group.group_name
    return group


def group_named(name: str) -> Group:
    return [group for group, its_name in _traceable_groups.items() if its_name == name][-1]


@torch.library.custom_op(
    "dsbackend::collective",
    mutates_args=(),
    schema="(Tensor tensor, str forward, str backward, str group, int dim, SymInt[]? sizes) -> Tensor",
)
def _collective_operator(
    tensor: Tensor, forward: str, backward: str, group: str, dim: int, sizes: list[int] | None
) -> Tensor:
    if forward == "identity":
        return contiguous_copy(tensor)
    return run_operation(forward, tensor, group_named(group), dim, sizes).contiguous()


@_collective_operator.register_fake
def _collective_shape(
    tensor: Tensor, forward: str, backward: str, group: str, dim: int, sizes: list[int] | None
) -> Tensor:
    ranks = group_named(group)
    if forward == "all_gather":
        return tensor.new_empty(resized_shape(tensor, dim, sum(sizes) if sizes else tensor.shape[dim] * ranks.size))
    if forward in ("split", "reduce_scatter"):
        return tensor.new_empty(
            resized_shape(tensor, dim, sizes[ranks.rank] if sizes else shard_size(tensor, dim, ranks))
        )
    return tensor.new_empty(tensor.shape)


@torch.library.custom_op(
    "dsbackend::all_to_all",
    mutates_args=(),
    schema="(Tensor[] tensors, int split_dim, int join_dim, str group) -> Tensor[]",
)
def _all_to_all_operator(tensors: list[Tensor], split_dim: int, join_dim: int, group: str) -> list[Tensor]:
    return [contiguous_copy(each) for each in run_all_to_all(tensors, split_dim, join_dim, group_named(group))]


@_all_to_all_operator.register_fake
def _all_to_all_shapes(tensors: list[Tensor], split_dim: int, join_dim: int, group: str) -> list[Tensor]:
    ranks = group_named(group)
    shapes = [resized_shape(tensor, split_dim, shard_size(tensor, split_dim, ranks)) for tensor in tensors]
    for shape in shapes:
        shape[join_dim] *= ranks.size
    return [tensor.new_empty(shape) for tensor, shape in zip(tensors, shapes, strict=True)]


def _save_reverse(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    """Either operator's backward is the operator itself, with its second and third arguments exchanged."""
    _, second, third, *rest = inputs
    ctx.reverse = (third, second, *rest)


def _run_in_reverse(operator: Any) -> Any:
    return lambda ctx, grad: (operator(grad, *ctx.reverse), *[None] * len(ctx.reverse))


_collective_operator.register_autograd(_run_in_reverse(_collective_operator), setup_context=_save_reverse)
_all_to_all_operator.register_autograd(_run_in_reverse(_all_to_all_operator), setup_context=_save_reverse)
