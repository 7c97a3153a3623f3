"""What every Triton kernel shares: the launch, and 64-bit indices. Imported only on the way to a GPU."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one."""
    if 0 in grid:
        return
    with torch.cuda.device_of(first):
        kernel[grid](first, *args, **options)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def warps_for(block: int) -> int:
    """About 16 elements a thread, within what every card allows in one program."""
    return min(max(block // 512, 1), 16)


@triton.jit
def program_index():
    """64 bits wide, so that every offset derived from it holds past 2^31 elements."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def load_float(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
