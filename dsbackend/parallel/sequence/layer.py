"""Ulysses attention: an all-to-all turns a shard of the sequence with all heads into the full sequence with some."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from dsbackend.device.current import select_device
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.collectives import all_to_all_dims
from dsbackend.parallel.traceable import make_traceable
from dsbackend.sharding.dims import divisors
from dsbackend_kernels.rope.reference import rotate_half

HEADS = 2  # The dimension, in all that follows.


class DistributedAttention(nn.Module):
    """Ulysses attention around a function of (sequence, batch, heads, size) tensors, or of batch-first ones.

    Args:
        local_attention: Called with the full sequence of this rank's heads.
        sequence_process_group: The ranks that share each sequence.
        scatter_idx: The heads' dimension, which must be 2.
        gather_idx: 0 or 1. As in DeepSpeed, it is `batch_dim_idx` in each call that says where the sequence is.
        sp_stream: Not needed, because queries, keys and values travel in one all-to-all.
        num_kv_heads: If given, the degree is checked against it at once.
        validate_shards: Whether each call checks that the ranks' parts are equally long.
    """

    def __init__(
        self,
        local_attention: Callable[..., Tensor],
        sequence_process_group: ProcessGroup,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if scatter_idx != HEADS or gather_idx not in (0, 1):
            raise UnsupportedError(
                f"scatter_idx is {scatter_idx} and gather_idx {gather_idx}, but the heads must be dimension 2 and the "
                "sequence 0 or 1. Transpose the tensors."
            )
        self.local_attn = local_attention
        self.validate_shards = validate_shards
        device = select_device()
        self.group = Group(sequence_process_group, device) if sequence_process_group else Group.world(device)
        make_traceable(self.group)
        if num_kv_heads:
            check_heads(self.group.size, None, num_kv_heads)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: Sequence[Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if batch_dim_idx not in (0, 1):
            raise UsageError(f"batch_dim_idx is {batch_dim_idx!r}. It should be 0 or 1.")
        dim = 1 - batch_dim_idx
        if self.validate_shards:
            lengths = control.all_gather_json(
                self.group, [tensor.shape[dim] for tensor in (query, key, value)], "attention"
            )
            if any(other != lengths[0] for other in lengths):
                raise UsageError(f"The ranks' query, key and value lengths differ: {lengths}. Pad the sequence.")
        query, key, value = to_heads(query, key, value, dim, self.group)
        if rotary_pos_emb is not None:
            cos, sin = (table.transpose(0, 1) for table in rotary_pos_emb[:2])
            query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
        return to_sequence(self.local_attn(query, key, value, *args, **kwargs), dim, self.group)


def to_heads(query: Tensor, key: Tensor, value: Tensor, dim: int, group: Group) -> tuple[Tensor, ...]:
    """The full sequence, which lies along `dim`, of this rank's heads."""
    check_heads(group.size, query.shape[HEADS], key.shape[HEADS])
    return all_to_all_dims([query, *with_key_heads_for(group.size, key, value)], HEADS, dim, group)


def with_key_heads_for(degree: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Ranks that share a key head each get a copy."""
    if (copies := degree // key.shape[HEADS]) > 1:
        return key.repeat_interleave(copies, HEADS), value.repeat_interleave(copies, HEADS)
    return key, value


def to_sequence(context: Tensor, dim: int, group: Group) -> Tensor:
    return all_to_all_dims([context], dim, HEADS, group)[0]


def fits_heads(degree: int, heads: int | None, key_heads: int) -> bool:
    return not (heads and heads % degree) and (key_heads % degree == 0 or degree % key_heads == 0)


def check_heads(degree: int, heads: int | None, key_heads: int) -> None:
    if not fits_heads(degree, heads, key_heads):
        counts = f"{heads} attention heads and " if heads else ""
        raise ConfigError(
            f"The sequence-parallel degree is {degree}, which does not divide the {counts}{key_heads} key-value heads. "
            f"Use one of {[size for size in divisors(heads or key_heads) if fits_heads(size, heads, key_heads)]}."
        )


def _rotated(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turning, rest = tensor[..., : cos.shape[-1]], tensor[..., cos.shape[-1] :]
    turned = turning * cos + rotate_half(turning) * sin
    return torch.cat([turned, rest], -1) if rest.numel() else turned
