"""Bytes sent and memory a rank in each tensor-parallel mode, counted: `python -m benchmarks.tensor_grids`.

One process runs the first rank's forward and backward of the example GPT's block, on tensors without memory and with
groups that only count. So any model and any number of ranks take a second, and the figures hold on any hardware.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.harness.measure import MIB
from benchmarks.harness.ranks import pinned_ranks
from benchmarks.harness.report import table
from dsbackend.distributed import group as transport
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh, set_current_mesh
from dsbackend.errors import ConfigError
from dsbackend.parallel.tensor.grid import current_grid, grid_degrees
from dsbackend.sharding.dims import Axis, ParallelDims
from dsbackend.sharding.spec import spec_of
from examples.grid_gpt.model import Block, Sizes

CPU = torch.device("cpu")


class Shape(NamedTuple):
    batch: int
    sizes: Sizes


class Counts(NamedTuple):
    """Bytes, for one block in bf16."""

    sent: float  # In forward and backward.
    sent_each_step: float  # To sum the gradients of copies, in fp32.
    weights: int
    activations: int  # Kept for backward.


def sent_by_ring(operation: str, nbytes: int, num_ranks: int) -> float:
    return nbytes * (num_ranks - 1) / num_ranks * (2 if operation == "all_reduce" else 1)


def count_block(mesh: Mesh, shape: Shape) -> Counts:
    """`mesh` is the current one."""
    block, grid, sizes = Block(shape.sizes), current_grid(), shape.sizes
    for param in block.parameters():
        param.data = param.data.bfloat16()
    hidden = [shape.batch // grid.depth.size, sizes.length, grid.columns.share(sizes.width)]
    if (dim := grid.token_dim(sizes.sequence_dim)) is not None:
        hidden[dim] //= grid.rows.size
    sent: list[float] = []
    kept: dict[torch.UntypedStorage, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    transport.listeners.append(lambda operation, nbytes, size, _: sent.append(sent_by_ring(operation, nbytes, size)))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = block(torch.ones(hidden, dtype=torch.bfloat16, requires_grad=True))
    output.backward(output.detach())
    transport.listeners.pop()
    copies = [(param, mesh[axis].size) for param in block.parameters() for axis in spec_of(param).partial_axes]
    each_step = sum(sent_by_ring("all_reduce", 4 * param.numel(), size) for param, size in copies)
    weights = sum(kept.pop(param.untyped_storage(), param.nbytes) for param in block.parameters())
    return Counts(sum(sent), each_step, weights, sum(kept.values()))


class _SilentBackend:
    def __getattr__(self, _operation: str) -> Callable[..., Callable[[], None]]:
        return lambda *_: lambda: None


class _ImaginedMesh(Mesh):
    """The first rank's view of a job whose other ranks do not exist."""

    def make_group(self, axis: Axis) -> Group:
        group: Any = Group(None, CPU)
        group.size = self.dims.size(axis)
        group._process_group, group._backend = SimpleNamespace(group_name=str(axis)), _SilentBackend()
        return group


def count_alone(num_ranks: int, mode: str, depth: int | None, shape: Shape) -> Counts:
    mesh = _ImaginedMesh(ParallelDims.of(num_ranks, **grid_degrees(num_ranks, mode, depth)), CPU)
    set_current_mesh(mesh)
    try:
        with FakeTensorMode():
            return count_block(mesh, shape)
    finally:
        set_current_mesh(None)


def rows_for(num_ranks: int, shape: Shape) -> list[dict[str, object]]:
    replicated = shape._replace(sizes=replace(shape.sizes, sequence_dim=None))
    layouts: dict[str, tuple[str, int | None, Shape]] = {}
    layouts |= {"1d": ("1d", None, replicated), "1d, sequence_dim": ("1d", None, shape), "2d": ("2d", None, shape)}
    for depth in range(2, round(num_ranks ** (1 / 3)) + 1):
        layouts[f"2.5d, depth {depth}"] = ("2.5d", depth, shape)
    rows: list[dict[str, object]] = []
    for name, layout in (layouts | {"3d": ("3d", None, shape)}).items():
        try:
            counts = count_alone(num_ranks, *layout)
        except ConfigError:  # The ranks make no such grid, or do not divide the heads.
            continue
        headings = ("Sent a micro-batch", "Sent a step", "Weights", "Activations")
        figures = {heading: f"{count / MIB:,.0f}" for heading, count in zip(headings, counts, strict=True)}
        rows.append({"Ranks": num_ranks, "Mode": name, **figures})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 16, 64])
    parser.add_argument("--batch", type=int, default=16, help="a multiple of depth x q")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--head-size", type=int, default=128)
    options = parser.parse_args()
    shape = Shape(options.batch, Sizes(length=options.length, width=options.width, head_size=options.head_size))
    with pinned_ranks(1) as ranks:
        rows = [row for count in options.ranks for row in ranks.run(rows_for, count, shape)[0]]
    print(f"MiB a rank for one block of width {options.width}, in bf16, on {options.batch} x {options.length} tokens")
    print(table(rows, text_columns=2))


if __name__ == "__main__":
    main()
