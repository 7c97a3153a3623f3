"""Hidden states that pass from one block to the next as shards of the sequence.

The code between the blocks is the model's own, and may do anything with them: collect them for `output_hidden_states`,
add an image's features, or save them for a recomputation. So they travel in a tensor of the full shape that holds only
this rank's tokens. The next block takes those out, and any other use gathers the rest first. The ranks of a group run
the same code, so they all gather at the same point.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsbackend._torch_private import disabled_torch_function, make_wrapper_subclass, tree_leaves, tree_map_only
from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.sharding.layout import part_sizes

SEQUENCE_DIM = 1
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)

Tree = TypeVar("Tree")


@dataclass
class _Contents:
    """What a tensor shares with its aliases. Once gathered it stays so, because it may then be changed in place."""

    values: Tensor
    length: int
    group: Group
    is_gathered: bool = False

    def full(self) -> Tensor:
        if not self.is_gathered:
            sizes = part_sizes(self.length, self.group.size)
            self.values = collectives.all_gather(self.values, SEQUENCE_DIM, self.group, sizes)
            self.is_gathered = True
        return self.values


class SequenceShard(Tensor):
    contents: _Contents
    __torch_function__ = disabled_torch_function

    @staticmethod
    def __new__(cls, contents: _Contents) -> "SequenceShard":
        shape = list(contents.values.shape)
        shape[SEQUENCE_DIM] = contents.length
        tensor = make_wrapper_subclass(cls, torch.Size(shape), contents.values.dtype, contents.values.device)
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation in _ALIASES:
            return SequenceShard(args[0].contents)
        args, kwargs = tree_map_only(SequenceShard, lambda tensor: tensor.contents.full(), (args, kwargs or {}))
        return operation(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<this rank's tokens of a tensor of shape {list(self.shape)}>"


def to_local(tensor: Tensor, group: Group) -> Tensor:
    """This rank's tokens of a `SequenceShard`, or of a replicated tensor."""
    if isinstance(tensor, SequenceShard):
        return _ToLocal.apply(tensor, group)
    return collectives.split_along(tensor, SEQUENCE_DIM, group, part_sizes(tensor.shape[SEQUENCE_DIM], group.size))


def from_local(shard: Tensor, length: int, group: Group) -> Tensor:
    """The `SequenceShard` of a sequence of `length` tokens."""
    return _FromLocal.apply(shard, length, group)


def unshard(tree: Tree) -> Tree:
    """Put a plain tensor in the place of each `SequenceShard`, so that one rank may use it alone."""
    if not any(isinstance(leaf, SequenceShard) for leaf in tree_leaves(tree)):
        return tree
    return tree_map_only(SequenceShard, _Unshard.apply, tree)


def _own_tokens(tensor: Tensor, group: Group) -> Tensor:
    if isinstance(tensor, SequenceShard):
        if not tensor.contents.is_gathered:
            return tensor.contents.values.detach()
        tensor = tensor.contents.values
    return to_local(tensor.detach(), group)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.reverse = (tensor.shape[SEQUENCE_DIM], group)
        return _own_tokens(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return from_local(grad, *ctx.reverse), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, length: int, group: Group) -> Tensor:
        ctx.group = group
        return SequenceShard(_Contents(shard.detach(), length, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return to_local(grad, ctx.group), None, None


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: SequenceShard) -> Tensor:
        return tensor.contents.full().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
