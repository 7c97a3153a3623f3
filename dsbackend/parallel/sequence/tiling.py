"""Running a function on one tile of the sequence at a time, and again in backward, so that only one tile is in memory.

`compute_params` is accepted for DeepSpeed's sake. The engine takes any number of gradients for a parameter as it is.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dsbackend.errors import ConfigError


class TiledMLP:
    @staticmethod
    def apply(fn: Callable[..., Tensor], self: Any, x: Tensor, shards: int, compute_params: Any = None) -> Tensor:
        """`fn(self, x)`, for `x` of shape (..., sequence, hidden)."""
        return torch.cat([_recomputed(fn, self, tile) for tile in x.chunk(shards, -2)], -2)


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Any,
        output_reduction: str,
    ) -> Tensor:
        """The mean or sum of `fn(self, x, y[, mask])` over tiles of the flattened batch and sequence."""
        if output_reduction not in ("mean", "sum"):
            raise ConfigError(f'output_reduction is {output_reduction!r}. It should be "mean" or "sum".')
        tiles = zip(*(each.flatten(0, 1).chunk(shards) for each in (x, y, mask) if each is not None), strict=True)
        return getattr(torch.stack([_recomputed(fn, self, *tile) for tile in tiles]), output_reduction)()


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: Any = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """`fn(**kwargs)` on tiles along dimension 1. The outputs are joined, and then reduced unless that is None."""
    if output_reduction not in ("mean", "sum", None):
        raise ConfigError(f'output_reduction is {output_reduction!r}. It should be "mean", "sum" or None.')

    def on_tile(*tile: Tensor) -> Tensor:
        return torch.atleast_1d(fn(**dict(zip(kwargs_to_shard, tile, strict=True)), **kwargs_to_pass))

    tiles = zip(*(tensor.split(-(-seqlen // shards), 1) for tensor in kwargs_to_shard.values()), strict=True)
    output = torch.cat([_recomputed(on_tile, *tile) for tile in tiles], output_unshard_dimension)
    return getattr(output, output_reduction)() if output_reduction else output


def _recomputed(fn: Callable[..., Tensor], *args: Any) -> Tensor:
    return checkpoint(fn, *args, use_reentrant=False)
