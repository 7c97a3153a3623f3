"""What every Triton kernel shares: the launch, and 64-bit indices. Imported only on the way to a GPU."""

# Triton gives annotations a meaning of its own, so its functions go without.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

TILE = {"ROWS": 32, "COLUMNS": 128, "num_warps": 8}

# Before Triton 3.3 a compiled kernel takes other arguments, and for AMD's GPUs it depends on the tensors' sizes too.
_CAN_RELAUNCH = torch.version.hip is None and tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 3)
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}  # Each compiled kernel, and its constexpr arguments.


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one. Constexprs go by keyword.

    Triton takes longer to find the compiled kernel than a small one takes to run, so later launches go straight to it.
    """
    if 0 in grid:
        return
    traits, values = _specialization(args)
    key = (kernel.fn, *traits, *options.items())
    if (found := _compiled.get(key)) and (device := args[0].get_device()) == torch.cuda.current_device():
        stream = triton.runtime.driver.active.get_current_stream(device)
        found[0][(*grid, 1, 1)](*values, *found[1], stream=stream)
        return
    with torch.cuda.device_of(args[0]):
        compiled = kernel[grid](*args, **options)
    if _CAN_RELAUNCH and isinstance(compiled, CompiledKernel):  # The interpreter compiles nothing.
        assert not any(param.is_constexpr for param in kernel.params[: len(args)])
        _compiled[key] = compiled, [options.get(param.name, param.default) for param in kernel.params[len(args) :]]


def _specialization(args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """All that Triton compiles a kernel for in each argument, and the arguments with addresses in place of tensors."""
    traits: list[Any] = []
    values = []
    for arg in args:
        if type(arg) is int:
            traits.append((arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31, arg < 2**63))
        elif arg is None or isinstance(arg, float):
            traits.append(type(arg))
        elif isinstance(arg, Tensor):
            values.append(address := arg.data_ptr())
            traits.append((arg.dtype, arg.get_device(), address % 16 == 0))
            continue
        else:
            traits.append(arg)
        values.append(arg)
    return traits, values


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
