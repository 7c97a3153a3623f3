"""How each of a linear layer's three products is quantized."""

from dataclasses import dataclass

import torch

from dsbackend.config.quantization import Product, Subchannel

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_DTYPES = {"e4m3": E4M3, "e5m2": E5M2, "int8": torch.int8}


@dataclass(frozen=True)
class Recipe:
    """That of one product. Its left operand is the input in forward, and the output's gradient in backward."""

    left: torch.dtype
    right: torch.dtype
    block_size: int | None  # Elements along the summed dimension that share a scale: 0 for a row, None for all.
    hadamard_size: int
    rounds_stochastically: bool
    is_emulated: bool  # Whether the rounded operands are multiplied in fp32, because no kernel takes them.

    @property
    def is_tensorwise(self) -> bool:
        """Whether it runs on the kernels with one scale for each operand, which is the fastest way."""
        return self.block_size is None and not (self.is_emulated or self.rounds_stochastically)


@dataclass(frozen=True)
class Recipes:
    """A product whose recipe is None is not quantized."""

    forward: Recipe | None
    dx: Recipe | None
    dw: Recipe | None

    @classmethod
    def of(cls, section: Subchannel, has_fp8: bool) -> "Recipes":
        """`has_fp8` tells whether the device multiplies FP8 matrices."""
        forward = _recipe(section.forward, has_fp8, is_backward=False)
        return cls(forward, *(_recipe(product, has_fp8, is_backward=True) for product in (section.dx, section.dw)))

    @property
    def emulated(self) -> list[str]:
        return [name for name, recipe in vars(self).items() if recipe and recipe.is_emulated]

    @property
    def share_casts(self) -> bool:
        """Whether the two products that read each tensor round it alike, so that one cast serves both."""
        return (
            bool(self.forward and self.forward.is_tensorwise and self.dx and self.dx.is_tensorwise)
            and self.dx == self.dw
        )

    @property
    def need_only_e4m3_weights(self) -> bool:
        """Whether both products that read the weight round it to the nearest e4m3, and so can be given that."""
        return all(
            recipe and recipe.right is E4M3 and not (recipe.hadamard_size or recipe.rounds_stochastically)
            for recipe in (self.forward, self.dx)
        )


def _recipe(product: Product, has_fp8: bool, is_backward: bool) -> Recipe | None:
    if product.format == "none":
        return None
    left = right = _DTYPES[product.format or "e4m3"]
    if is_backward and product.format is None and product.block_size is None:
        left = E5M2  # Under one scale, a gradient needs range more than precision.
    has_kernel = has_fp8 and right is E4M3 and not product.block_size
    return Recipe(left, right, product.block_size, product.hadamard_size, product.stochastic_rounding, not has_kernel)
