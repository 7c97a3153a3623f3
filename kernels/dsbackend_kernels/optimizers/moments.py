"""Adam's moments as 8-bit floats, in blocks of 16 that share an exponent: 17 bytes for 16 elements.

A code is an fp32 number cut to 3 bits of mantissa, with its exponent counted from the block's largest. The first moment
has a sign and 4 bits of exponent. The second, which is its square, has no sign and 5. So both keep an element whose
gradient is 30,000 times smaller than its neighbour's. Below that the first becomes zero and the second stays at its
smallest code, and so an update can only shrink. Code 0 is zero.

Every such value is a bf16 number, and quantizing it again gives the same code. So checkpoints hold bf16, and a job
resumes exactly. The updates round stochastically, because a decay of 0.1% would never reach the next code otherwise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsbackend_kernels.pieces import pieces

BLOCK = 16
_DROPPED_BITS = 20  # Of fp32's 23 bits of mantissa.
_NEAREST = 1 << 15


@dataclass(frozen=True)
class QuantizedMoment:
    """Views of memory that the caller owns."""

    codes: Tensor  # uint8.
    exponents: Tensor  # uint8, one for each block.
    is_signed: bool

    @staticmethod
    def nbytes(numel: int) -> int:
        return numel + numel // BLOCK

    @classmethod
    def of(cls, memory: Tensor, is_signed: bool) -> "QuantizedMoment":
        """`memory` is a flat uint8 tensor of `nbytes` elements. Zero bytes stand for zeros."""
        num_blocks = len(memory) // (BLOCK + 1)
        codes, exponents = memory.split([num_blocks * BLOCK, num_blocks])
        return cls(codes, exponents, is_signed)

    def __getitem__(self, part: slice) -> "QuantizedMoment":
        if part.start % BLOCK or part.stop % BLOCK:
            raise ValueError(f"The elements from {part.start} to {part.stop} are not whole blocks of {BLOCK}.")
        exponents = self.exponents[part.start // BLOCK : part.stop // BLOCK]
        return QuantizedMoment(self.codes[part], exponents, self.is_signed)

    def dequantize(self, part: slice | None = None) -> Tensor:
        """A bf16 copy of the values, or of any range of them."""
        if part is not None:
            start = part.start - part.start % BLOCK
            blocks = self[start : part.stop + -part.stop % BLOCK]
            return blocks.dequantize()[part.start - start : part.stop - start]
        codes = self.codes.view(-1, BLOCK).short()
        magnitudes = codes & (self._num_codes - 1)
        bits = (magnitudes + self._base(self.exponents.short())).mul_(magnitudes != 0) << (_DROPPED_BITS - 16)
        return bits.bitwise_or_((codes - magnitudes) << 8).view(torch.bfloat16).view(-1)

    def copy_(self, values: Tensor) -> None:
        """Store flat values, rounded to nearest."""
        for span in pieces(values):
            part = self[span]
            codes, exponents = part.quantize(values[span], _NEAREST)
            part.codes.copy_(codes)
            part.exponents.copy_(exponents)

    def quantize(self, values: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
        """The codes and the exponents for these values. The low 16 bits of `noise` are added below the last digit."""
        bits = values.float().view(torch.int32).long()
        rounded = ((bits & 0x7FFFFFFF) + ((noise & 0xFFFF) << (_DROPPED_BITS - 16))) >> _DROPPED_BITS
        rounded = rounded.clamp_(max=0x7FF).view(-1, BLOCK)
        exponents = rounded.amax(1) >> 3
        codes = (rounded - self._base(exponents)).clamp_(min=0 if self.is_signed else 1).mul_(rounded != 0).view(-1)
        return codes | (bits >> 24 & 0x80) if self.is_signed else codes, exponents

    @property
    def _num_codes(self) -> int:
        return 128 if self.is_signed else 256

    def _base(self, exponents: Tensor) -> Tensor:
        return ((exponents + 1) * 8 - self._num_codes)[:, None]
