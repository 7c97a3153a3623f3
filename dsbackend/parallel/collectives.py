"""Collectives on activations, with gradients. The backward of each is another of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsbackend._torch_private import compiler_disabled, is_sole_user_of_storage
from dsbackend.distributed.group import Group, Work
from dsbackend.errors import UsageError

_LABEL = "a parallel layer's activations"


def copy_to(tensor: Tensor, group: Group) -> Tensor:
    """Pass a replicated tensor to code that differs by rank. Its gradient is the sum of the ranks' gradients."""
    return _collective(tensor, "identity", "all_reduce", group) if tensor.requires_grad else tensor


def sum_over(tensor: Tensor, group: Group, in_place: bool = False) -> Tensor:
    """All-reduce the ranks' terms. Ask for it `in_place` only if nothing else, autograd included, needs `tensor`."""
    return _collective(tensor, "all_reduce_" if in_place else "all_reduce", "identity", group)


def gather_along(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """All-gather shards, for a use that is the same on every rank. The shards are equal unless `sizes` is given."""
    return _collective(tensor, "all_gather", "split", group, dim, sizes)


def split_along(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """This rank's shard of a replicated tensor."""
    return _collective(tensor, "split", "all_gather", group, dim, sizes)


def sum_and_split(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """Reduce-scatter the ranks' terms."""
    return _collective(tensor, "reduce_scatter", "all_gather", group, dim, sizes)


def gather_for_own_use(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """All-gather shards, for a use that differs by rank."""
    return _collective(tensor, "all_gather", "reduce_scatter", group, dim, sizes)


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """The same values. A gradient that every rank has in full becomes a term of their sum with a factor of 1 / size."""
    return _ScaleGradient.apply(tensor, factor) if tensor.requires_grad and torch.is_grad_enabled() else tensor


def all_to_all_dims(tensors: Sequence[Tensor], split_dim: int, join_dim: int, group: Group) -> tuple[Tensor, ...]:
    """Go from shards along `join_dim` to shards along `split_dim`. One all-to-all moves all the tensors."""
    if name := _name_in_graph(group):
        return tuple(torch.ops.dsbackend.all_to_all(list(tensors), split_dim, join_dim, name))
    return _apply_eagerly(_AllToAll, split_dim, join_dim, group, *tensors)


def all_gather(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Tensor:
    """The ranks' shards side by side, outside autograd."""
    return start_all_gather(tensor, dim, group, sizes).wait()


class Pending(NamedTuple):
    """A collective in flight, outside autograd."""

    work: Work | None
    result: Callable[[], Tensor]
    sent: Tensor | None = None  # See Note [Buffers in flight].

    @classmethod
    def done(cls, result: Tensor) -> "Pending":
        return cls(None, lambda: result)

    def wait(self) -> Tensor:
        if self.work:
            self.work.wait()
        return self.result()


def start_all_gather(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Pending:
    sizes = sizes or [tensor.shape[dim]] * group.size
    dim %= tensor.dim()
    own = _padded(tensor.detach(), dim, max(sizes)).contiguous()
    shards = own.new_empty(group.size, *own.shape)

    def joined() -> Tensor:
        if min(sizes) == max(sizes):
            return shards.movedim(0, dim).flatten(dim, dim + 1).contiguous()  # No copy along the outermost dimension.
        return torch.cat([shard.narrow(dim, 0, size) for shard, size in zip(shards, sizes, strict=True)], dim)

    return Pending(group.all_gather(shards.view(-1), own.view(-1), _LABEL), joined, own)


def start_all_reduce(tensor: Tensor, group: Group) -> Pending:
    """It may overwrite `tensor`, unless something else has its memory, as selective recomputation does."""
    total = tensor.detach().contiguous() if is_sole_user_of_storage(tensor) else contiguous_copy(tensor.detach())
    return Pending(group.all_reduce(total, _LABEL), lambda: total)


def start_reduce_scatter(tensor: Tensor, dim: int, group: Group, sizes: Sequence[int] | None = None) -> Pending:
    """It leaves `tensor` as it is."""
    sizes = sizes or [shard_size(tensor, dim, group)] * group.size
    terms = torch.stack([_padded(part, dim, max(sizes)) for part in tensor.split(list(sizes), dim)]).contiguous()
    shard = tensor.new_empty(terms.shape[1:])
    work = group.reduce_scatter(shard.view(-1), terms.view(-1), _LABEL)
    return Pending(work, lambda: shard.narrow(dim, 0, sizes[group.rank]).contiguous(), terms)


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    missing = size - tensor.shape[dim]
    return torch.cat([tensor, tensor.new_zeros(resized_shape(tensor, dim, missing))], dim) if missing else tensor


def _collective(
    tensor: Tensor, forward: str, backward: str, group: Group, dim: int = 0, sizes: Sequence[int] | None = None
) -> Tensor:
    if name := _name_in_graph(group):
        return torch.ops.dsbackend.collective(
            tensor, forward.rstrip("_"), backward, name, dim, list(sizes) if sizes else None
        )
    return _apply_eagerly(_Collective, tensor, forward, backward, group, dim, sizes)


def _name_in_graph(group: Group) -> str | None:
    """See Note [Compiling collectives]. The operators exist once a group has a name."""
    return getattr(group, "traced_name", None) if torch.compiler.is_compiling() else None


@compiler_disabled
def _apply_eagerly(function: type[torch.autograd.Function], *args: Any) -> Any:
    return function.apply(*args)


def run_operation(operation: str, tensor: Tensor, group: Group, dim: int, sizes: Sequence[int] | None) -> Tensor:
    match operation:
        case "all_reduce_":
            return start_all_reduce(tensor, group).wait()
        case "all_reduce":
            return start_all_reduce(contiguous_copy(tensor), group).wait()
        case "all_gather":
            return all_gather(tensor, dim, group, sizes)
        case "reduce_scatter":
            return start_reduce_scatter(tensor, dim, group, sizes).wait()
        case "split":
            shards = tensor.split(list(sizes) if sizes else shard_size(tensor, dim, group), dim)
            return contiguous_copy(shards[group.rank])
    return tensor


def run_all_to_all(tensors: Sequence[Tensor], split_dim: int, join_dim: int, group: Group) -> list[Tensor]:
    by_rank = [
        tensor.unflatten(split_dim, (group.size, shard_size(tensor, split_dim, group))).movedim(split_dim, 0)
        for tensor in tensors
    ]
    widths = [shards[0].numel() for shards in by_rank]
    # Under autocast a rotary embedding may have left queries and keys in a wider dtype than values.
    widest = max(tensors, key=Tensor.element_size)
    sent = widest.new_empty(group.size, sum(widths))
    received = torch.empty_like(sent)
    for columns, shards in zip(sent.split(widths, 1), by_rank, strict=True):
        columns.view(shards.shape).copy_(shards)
    group.all_to_all(received, sent, _LABEL).wait()
    return [
        columns.view(shards.shape).movedim(0, join_dim).flatten(join_dim, join_dim + 1).to(shards.dtype)
        for columns, shards in zip(received.split(widths, 1), by_rank, strict=True)
    ]


def shard_size(tensor: Tensor, dim: int, group: Group) -> int:
    size = tensor.shape[dim] // group.size
    if tensor.shape[dim] % group.size:
        raise UsageError(
            f"Dimension {dim} of a tensor of shape {list(tensor.shape)} cannot be shared equally among {group.size} "
            f"ranks. Pad it to {(size + 1) * group.size}."
        )
    return size


def resized_shape(tensor: Tensor, dim: int, size: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


def contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, forward: str, backward: str, group: Group, dim: int, sizes: Sequence[int] | None
    ) -> Tensor:
        ctx.reverse = (backward, forward.rstrip("_"), group, dim, sizes)
        # It is detached, because a view would forbid in-place operations on it.
        return run_operation(forward, tensor, group, dim, sizes).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Collective.apply(grad, *ctx.reverse), None, None, None, None, None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        if torch.compiler.is_compiling():
            return tensor.clone()
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        # With create_graph the factor must not act again: a term of a sum has the same gradient as the sum.
        return None if grad is None else scale_gradient(grad, 1 / ctx.factor) * ctx.factor, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split_dim: int, join_dim: int, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.reverse = (join_dim, split_dim, group)
        return tuple(tensor.detach() for tensor in run_all_to_all(tensors, split_dim, join_dim, group))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *_AllToAll.apply(*ctx.reverse, *grads)
