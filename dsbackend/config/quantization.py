"""The `quantization` section: the matrix products of linear layers in 8 bits."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ValidationInfo, field_validator

from dsbackend.config.section import Section, honoured
from dsbackend.config.values import AnyCase, Count, Names, unquote


class Product(Section):
    strict = True

    format: Annotated[Literal["e4m3", "e5m2", "int8", "none"], AnyCase] | None = honoured(
        None, "The format of both operands. If absent it is e4m3, but e5m2 for a gradient with a single scale."
    )
    block_size: Annotated[Literal[0, 32, 64, 128, 256], BeforeValidator(unquote)] | None = honoured(
        None, "How many elements along the summed dimension share a scale: 0 for a row, and if absent the whole tensor."
    )
    hadamard_size: Count = honoured(
        0, "Rotate both operands in groups of this many elements first, to spread outliers."
    )
    stochastic_rounding: bool = honoured(False, "Round up or down at random, so that the rounding has no bias.")

    @field_validator("hadamard_size")
    @classmethod
    def _fits_in_a_block(cls, size: int, info: ValidationInfo) -> int:
        if size & (size - 1) or size > (info.data.get("block_size") or 0):
            raise ValueError("It should be 0, or a power of two up to a block_size that is given beside it")
        return size


class Subchannel(Section):
    strict = True

    enabled: bool = honoured(False, "Run the matrix products of linear layers and experts in 8 bits. It needs torchao.")
    modules: Names = honoured(["*"], "Shell patterns for the names of the modules to convert.")
    exclude_modules: Names = honoured(["*lm_head*", "*router*", "*.gate"], "Patterns for those to leave alone.")
    forward: Product = honoured(Product(), "The recipe of a layer's output.")
    dx: Product = honoured(Product(), "The recipe of its input's gradient.")
    dw: Product = honoured(Product(), "The recipe of its weight's gradient.")


class Quantization(Section):
    strict = True

    subchannel: Subchannel = honoured(Subchannel(), "FP8 and INT8 matrix products.")
