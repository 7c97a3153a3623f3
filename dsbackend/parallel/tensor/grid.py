"""The grid of tensor-parallel ranks, depth x rows x columns. Every mode is a shape of it.

    1d     1 x n x 1
    2d     1 x q x q
    2.5d   d x q x q, with a copy of the weights at each depth
    3d     q x q x q, with a shard of them at each depth

A model's activations alternate between two layouts. Each axis shards this of them:

                                      depth    rows                 columns
    hidden (between blocks)           batch    batch or sequence    features
    inner (after a column layer)      batch    features             batch

So a column layer all-gathers its tokens over the rows, multiplies, and reduce-scatters over the columns. A row layer
does the same with the two axes exchanged. A collective over an axis of one rank is left out, which leaves Megatron's
layers for 1d. Only there may the rows hold copies of the hidden states, in place of shards.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt
from typing import NamedTuple
from weakref import WeakSet

from torch import Tensor, nn

from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh, current_mesh
from dsbackend.errors import ConfigError, UsageError
from dsbackend.parallel import collectives
from dsbackend.parallel.exchange import Exchange
from dsbackend.sharding.dims import ParallelDims
from dsbackend.sharding.layout import part_sizes
from dsbackend.sharding.spec import Partial, Placement, Shard, ShardingSpec

MODES = ("1d", "2d", "2.5d", "3d")
ROWS, COLUMNS = "tp_row", "tp_col"
COPYING_DEPTH, SHARDING_DEPTH = "tp_depth", "tp_shard"


def grid_degrees(size: int, mode: str, depth: int | None) -> dict[str, int]:
    """The mesh's axes for `size` ranks in a mode."""
    if mode not in MODES:
        raise ConfigError(f"mode is {mode!r}. It should be one of {', '.join(map(repr, MODES))}.")
    if depth is not None and mode != "2.5d":
        raise ConfigError(f"depth is {depth!r}, but only the mode '2.5d' has one, and this is {mode!r}. Leave it out.")
    if mode == "1d":
        return {"tp": size}
    if mode == "2.5d":
        depths = [size // side**2 for side in range(isqrt(size), 0, -1) if size % side**2 == 0]
        if type(depth) is not int or depth not in depths:
            raise ConfigError(
                f"The mode '2.5d' needs depth x q x q ranks, but tensor_parallel_size is {size} and depth is "
                f"{depth!r}. Use a depth from {depths}."
            )
        return {COPYING_DEPTH: depth, ROWS: isqrt(size // depth), COLUMNS: isqrt(size // depth)}
    axes = (ROWS, COLUMNS) if mode == "2d" else (SHARDING_DEPTH, ROWS, COLUMNS)
    side = round(size ** (1 / len(axes)))
    if side ** len(axes) != size:
        raise ConfigError(
            f"The mode {mode!r} needs {' x '.join('q' * len(axes))} ranks, but tensor_parallel_size is {size}. Use one "
            f"of {[each ** len(axes) for each in (2, 3, 4)]} and so on, or another mode."
        )
    return dict.fromkeys(axes, side)


class GridAxis(NamedTuple):
    name: str
    group: Group | None  # None if it has one rank.

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size

    def share(self, total: int) -> int:
        """How many of `total` features this rank has."""
        return total if self.group is None else part_sizes(total, self.group.size)[self.group.rank]

    def exchange(self, dim: int | None, sizes: Sequence[int] | None = None) -> Exchange | None:
        return None if self.group is None else Exchange(self.group, dim, sizes)

    def split(self, tensor: Tensor, dim: int | None, sizes: Sequence[int] | None = None) -> Tensor:
        return tensor if self.group is None or dim is None else collectives.split_along(tensor, dim, self.group, sizes)

    def gather(self, tensor: Tensor, dim: int | None, sizes: Sequence[int] | None = None) -> Tensor:
        return tensor if self.group is None or dim is None else collectives.gather_along(tensor, dim, self.group, sizes)


class Grid(NamedTuple):
    depth: GridAxis
    rows: GridAxis
    columns: GridAxis

    @property
    def is_1d(self) -> bool:
        return self.depth.group is None and self.columns.group is None

    def token_dim(self, sequence_dim: int | None) -> int | None:
        """The dimension of the hidden states that the rows shard."""
        if self.is_1d:
            return sequence_dim
        if sequence_dim is not None and sequence_dim < 0:
            raise ConfigError(
                f"sequence_dim is {sequence_dim}, which does not tell a grid whether the batch comes before the "
                "sequence. Count from the first dimension: 1 if it does, and 0 if the sequence comes first."
            )
        return sequence_dim or 0

    def spec(self, shape: Sequence[int], depth: Placement, rows: Placement | None, columns: Placement) -> ShardingSpec:
        # Depth comes last, because it cuts what the columns leave.
        along = ((self.rows, rows), (self.columns, columns), (self.depth, depth))
        placements = {axis.name: placement for axis, placement in along if axis.group and placement}
        has_shards = any(isinstance(placement, Shard) for placement in placements.values())
        return ShardingSpec(None, tuple(shape) if has_shards else None, {**placements})  # type: ignore[dict-item]

    def weight_spec(self, shape: Sequence[int], inner: Shard) -> ShardingSpec:
        """Of a matrix between hidden and inner features, of which `inner` cuts the latter."""
        hidden = Shard(1 - inner.dim)
        return self.spec(shape, hidden if self.depth.name == SHARDING_DEPTH else Partial(), inner, hidden)

    def weight_exchange(self, hidden_dim: int, hidden_size: int) -> Exchange | None:
        """How the depth gathers such a matrix, if it shards it."""
        sizes = part_sizes(self.columns.share(hidden_size), self.depth.size)
        return self.depth.exchange(hidden_dim, sizes) if self.depth.name == SHARDING_DEPTH else None

    def hidden_spec(self, size: int, sequence_dim: int | None) -> ShardingSpec:
        """Of a vector that acts on each token of the hidden states."""
        return self.spec((size,), Partial(), None if self.token_dim(sequence_dim) is None else Partial(), Shard(0))

    def check_batch(self, tensor: Tensor, dim: int) -> None:
        if tensor.shape[dim] % (parts := self.depth.size * self.columns.size):
            raise UsageError(
                f"A {' x '.join(str(axis.size) for axis in self)} grid of tensor-parallel ranks cuts each batch into "
                f"{parts} parts, but dimension {dim} of a tensor of shape {list(tensor.shape)} does not divide. Make "
                f"the micro-batch size a multiple of {parts}."
            )

    def split_batch(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's samples in the inner layout."""
        self.check_batch(tensor, dim)
        return self.columns.split(self.depth.split(tensor, dim), dim)

    def gather_batch(self, tensor: Tensor, dim: int) -> Tensor:
        return self.depth.gather(self.columns.gather(tensor, dim), dim)


def batch_dim_of(sequence_dim: int | None) -> int:
    return 1 if sequence_dim == 0 else 0


# Those that were built on a grid with `sequence_dim=0`. Their tokens, once flattened, are not in the batch's order.
sequence_first_layers: WeakSet[nn.Module] = WeakSet()

_ONE_RANK = Grid(*(GridAxis(name, None) for name in (COPYING_DEPTH, ROWS, COLUMNS)))


def current_grid() -> Grid:
    """That of the current mesh. It is kept on the mesh, where compiled code can read it."""
    mesh = current_mesh()
    if mesh is None:
        return _ONE_RANK
    if not hasattr(mesh, "tensor_grid"):
        vars(mesh)["tensor_grid"] = _grid_of(mesh)
    return mesh.tensor_grid  # type: ignore[attr-defined]


def with_current_grid(dims: ParallelDims) -> ParallelDims:
    """`dims`, with its "tp" axis in the shape that `initialize_model_parallel` has given to as many ranks."""
    mesh = current_mesh()
    if mesh is None or mesh.dims.size("tp") != dims.size("tp") or dims.size("tp") == 1:
        return dims
    grid = {name: mesh.dims.sizes[name] for name in mesh.dims.resolve("tp")}
    parts = (grid if name == "tp" else {name: size} for name, size in dims.sizes.items())
    return replace(dims, sizes={name: size for part in parts for name, size in part.items()})


def _grid_of(mesh: Mesh) -> Grid:
    from dsbackend.parallel.traceable import make_traceable  # It registers operators, which most jobs do not need.

    names = [name for name in mesh.dims.resolve("tp") if mesh.dims.sizes[name] > 1]
    depth = SHARDING_DEPTH if SHARDING_DEPTH in names else COPYING_DEPTH
    axes = (depth, "tp" if names == ["tp"] else ROWS, COLUMNS)
    if not set(names) <= set(axes) or (COLUMNS in names and mesh.dims.size(ROWS) != mesh.dims.size(COLUMNS)):
        raise ConfigError(
            f"The parallel layers cannot use a mesh with the axes {dict(mesh.dims.sizes)}. "
            f"Give it 'tp' alone, or {ROWS!r} and {COLUMNS!r} of one size, with {COPYING_DEPTH!r} or "
            f"{SHARDING_DEPTH!r} if it is to have depth."
        )
    return Grid(*(GridAxis(name, make_traceable(mesh[name]) if name in names else None) for name in axes))
