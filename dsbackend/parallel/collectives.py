"""Collectives with gradients. Each one's backward is its mirror image."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsbackend.distributed.group import Group, Work
from dsbackend.errors import UsageError

_LABEL = "a parallel layer's activations"


def copy_to(tensor: Tensor, group: Group) -> Tensor:
    """For a tensor that all ranks hold alike and each uses in its own way: the gradient is the sum of theirs."""
    if not tensor.requires_grad:
        return tensor
    return _mirrored(Tensor.detach, partial(_sum_of_copy, group=group), tensor)


def sum_over(tensor: Tensor, group: Group, in_place: bool = False) -> Tensor:
    """The sum of the ranks' terms. Ask for it `in_place` only if nothing else, autograd included, needs `tensor`."""
    return _mirrored(partial(_sum if in_place else _sum_of_copy, group=group), Tensor.detach, tensor)


def gather_along(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """Join the ranks' parts, for a use that is the same on every rank. The parts are equal unless `sizes` says so."""
    place: dict[str, Any] = {"dim": dim, "group": group, "sizes": sizes}
    return _mirrored(partial(joined, **place), partial(_own_part, **place), tensor)


def split_along(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """This rank's part of a tensor that all ranks hold alike."""
    place: dict[str, Any] = {"dim": dim, "group": group, "sizes": sizes}
    return _mirrored(partial(_own_part, **place), partial(joined, **place), tensor)


def sum_and_split(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's part of the sum of the ranks' terms."""
    return _mirrored(partial(_part_of_sum, dim=dim, group=group), partial(joined, dim=dim, group=group), tensor)


def gather_for_own_use(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """Join the ranks' parts, for a use that differs by rank."""
    return _mirrored(partial(joined, dim=dim, group=group), partial(_part_of_sum, dim=dim, group=group), tensor)


@torch.compiler.disable
def all_to_all_dims(tensors: Sequence[Tensor], split_dim: int, join_dim: int, group: Group) -> tuple[Tensor, ...]:
    """Go from holding a part of `join_dim` to holding a part of `split_dim`. One all-to-all moves all the tensors."""
    return _AllToAll.apply(split_dim, join_dim, group, *tensors)


def joined(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """The ranks' parts side by side, outside autograd."""
    sizes = sizes or [tensor.shape[dim]] * group.size
    if missing := max(sizes) - tensor.shape[dim]:
        shape = list(tensor.shape)
        shape[dim] = missing
        tensor = torch.cat([tensor, tensor.new_zeros(shape)], dim)
    parts = tensor.new_empty(group.size, *tensor.shape)
    group.all_gather(parts.view(-1), tensor.detach().contiguous().view(-1), _LABEL).wait()
    if dim % tensor.dim() == 0 and min(sizes) == max(sizes):
        return parts.flatten(0, 1)
    return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)


def start_sum(tensor: Tensor, group: Group) -> Callable[[], Tensor]:
    """Start an all-reduce in place, outside autograd. Returns what waits for it and gives the result."""
    total = tensor.detach().contiguous()
    return partial(_after, group.all_reduce(total, _LABEL), total)


def start_part_of_sum(tensor: Tensor, dim: int, group: Group) -> Callable[[], Tensor]:
    """The same for a reduce-scatter, which leaves `tensor` as it is."""
    terms = torch.stack(tensor.split(_equal_size(tensor, dim, group), dim)).contiguous()
    part = tensor.new_empty(terms.shape[1:])
    return partial(_after, group.reduce_scatter(part.view(-1), terms.view(-1), _LABEL), part)


def _after(transfer: Work, result: Tensor) -> Tensor:
    transfer.wait()
    return result


def _part_of_sum(tensor: Tensor, dim: int, group: Group) -> Tensor:
    return start_part_of_sum(tensor, dim, group)()


def _sum(tensor: Tensor, group: Group) -> Tensor:
    return start_sum(tensor, group)()


def _sum_of_copy(tensor: Tensor, group: Group) -> Tensor:
    return _sum(tensor.clone(memory_format=torch.contiguous_format), group)


def _own_part(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None) -> Tensor:
    part = tensor.split(list(sizes) if sizes else _equal_size(tensor, dim, group), dim)[group.rank]
    return part.clone(memory_format=torch.contiguous_format)


def _equal_size(tensor: Tensor, dim: int, group: Group) -> int:
    size, remainder = divmod(tensor.shape[dim], group.size)
    if remainder:
        raise UsageError(
            f"Dimension {dim} of a tensor of shape {list(tensor.shape)} cannot be shared equally among {group.size} "
            f"ranks. Pad it to {(size + 1) * group.size}."
        )
    return size


@torch.compiler.disable
def _mirrored(forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    return _Mirrored.apply(forward, backward, tensor)


class _Mirrored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, tensor: Tensor) -> Tensor:
        ctx.mirror = (backward, forward)
        return forward(tensor).detach()  # A view would forbid in-place operations on the result.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, _Mirrored.apply(*ctx.mirror, grad)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split_dim: int, join_dim: int, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mirror = (join_dim, split_dim, group)
        by_rank = [
            tensor.unflatten(split_dim, (group.size, _equal_size(tensor, split_dim, group))).movedim(split_dim, 0)
            for tensor in tensors
        ]
        widths = [parts[0].numel() for parts in by_rank]
        # Under autocast a rotary embedding may have left queries and keys wider than values.
        widest = max(tensors, key=Tensor.element_size)
        sent, received = widest.new_empty(group.size, sum(widths)), widest.new_empty(group.size, sum(widths))
        for columns, parts in zip(sent.split(widths, 1), by_rank, strict=True):
            columns.view(parts.shape).copy_(parts)
        group.all_to_all(received, sent, _LABEL).wait()
        return tuple(
            columns.view(parts.shape).movedim(0, join_dim).flatten(join_dim, join_dim + 1).to(parts.dtype).detach()
            for columns, parts in zip(received.split(widths, 1), by_rank, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *_AllToAll.apply(*ctx.mirror, *grads)
