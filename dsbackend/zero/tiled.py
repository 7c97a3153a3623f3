"""`TiledLinear`: a linear layer as a grid of smaller ones, of which stage 3 needs only a few at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.errors import ConfigError
from dsbackend.sharding.layout import part_sizes
from dsbackend.zero.gathered import GatheredParameters


class TiledLinear(nn.Module):
    """Computes what `nn.Linear` does. The tiles are `linears[out][in]`, and only the last of each row has a bias.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether there is a bias.
        in_splits: The number of tiles along the input.
        out_splits: The number of tiles along the output.
        input_is_already_split: Whether `forward` gets a list with one tensor for each input tile.
        combine_out_splits: If False, `forward` returns a list with one tensor for each output tile.
        linear_cls: Makes a tile.
        init_linear: A layer whose weights are copied.
        **kwargs: More arguments for `linear_cls`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: nn.Linear | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if not (1 <= in_splits <= in_features and 1 <= out_splits <= out_features):
            raise ConfigError(
                f"A layer of {in_features} inputs and {out_features} outputs cannot have in_splits={in_splits} and "
                f"out_splits={out_splits}. Each should be between 1 and its width."
            )
        self.in_features = in_features
        self.out_features = out_features
        self.in_splits = in_splits
        self.out_splits = out_splits
        self.use_bias = bias
        self.input_is_already_split = input_is_already_split
        self.combine_out_splits = combine_out_splits
        self._in_sizes = part_sizes(in_features, in_splits)
        self._out_sizes = part_sizes(out_features, out_splits)
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(width, height, bias=bias and index == in_splits - 1, **kwargs)
                for index, width in enumerate(self._in_sizes)
            )
            for height in self._out_sizes
        )
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
        parts = input_.split(self._in_sizes, dim=-1) if isinstance(input_, Tensor) else input_
        rows: list[Any] = [sum(tile(part) for tile, part in zip(row, parts, strict=True)) for row in self.linears]
        return torch.cat(rows, dim=-1) if self.combine_out_splits else rows

    @torch.no_grad()
    def copy_params_from(self, other: nn.Linear) -> None:
        """Take over a layer's weights. At stage 3, every rank calls it.

        Args:
            other: A layer of the same widths, which has a bias if this one has.
        """
        ours = (self.in_features, self.out_features, self.use_bias)
        theirs = (other.in_features, other.out_features, other.bias is not None)
        if ours != theirs:
            raise ConfigError(f"The inputs, outputs and bias are {ours} here, but {theirs} in the layer to copy.")
        with GatheredParameters(other.parameters()):
            for index, (row, weights) in enumerate(zip(self.linears, other.weight.split(self._out_sizes), strict=True)):
                with GatheredParameters(row.parameters(), modifier_rank=0):
                    for tile, weight in zip(row, weights.split(self._in_sizes, dim=1), strict=True):
                        tile.weight.copy_(weight)
                    if self.use_bias:
                        row[-1].bias.copy_(other.bias.split(self._out_sizes)[index])
