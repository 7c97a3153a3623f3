"""What every Triton kernel shares: the launch, and 64-bit indices. Imported only on the way to a GPU."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl

TILE = {"ROWS": 32, "COLUMNS": 128, "num_warps": 8}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one."""
    if 0 in grid:
        return
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **options)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def warps_for(block: int) -> int:
    """About 16 elements a thread, within what every card allows in one program."""
    return min(max(block // 512, 1), 16)


def tile_grid(rows: int, width: int) -> tuple[int, int]:
    return blocks(rows, TILE["ROWS"]), blocks(width, TILE["COLUMNS"])


def whole_rows(width: int) -> dict[str, int]:
    """Launch options for a kernel whose programs each hold ROWS whole rows: several, if they are narrow."""
    columns = power_of_two_above(width)
    rows = max(2048 // columns, 1)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps_for(rows * columns)}


@triton.jit
def program_index():
    """64 bits wide, so that every offset derived from it holds past 2^31 elements."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def load_float(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def tile(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's part of a matrix, on a grid from `tile_grid`: its rows, columns, offsets and mask."""
    row = program_index() * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, row * width + column, (row < rows) & (column < width)


@triton.jit
def store_column_sums(sums, values, column, width):
    """One row of `sums` for each row of tiles. Adding them up afterwards, unlike atomics, is deterministic."""
    tl.store(sums + program_index() * width + column, tl.sum(values, 0)[None, :], mask=column < width)
