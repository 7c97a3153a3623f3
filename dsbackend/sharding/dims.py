"""`ParallelDims`: the job's ranks on a grid of named axes. All arithmetic on ranks is here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

from dsbackend.errors import ConfigError

# Each axis with its family, outermost first: the ranks of the last axis talk most, and so are neighbours. A family's
# name stands for all its axes together. Any axis that is named tp_something belongs to "tp".
AXES = {
    "pp": "pp",
    "dp_replicate": "dp",
    "dp_shard": "dp",
    "ring": "sp",
    "ulysses": "sp",
    "tp": "tp",
}
DATA = ("dp", "sp")  # The ranks with the same part of the model, over which ZeRO shards.


@dataclass(frozen=True)
class SubAxis:
    """A regrouping of other axes, as expert parallelism and hpZ make. It is no factor of the world size.

    The ranks of `parent` are cut into runs of `run`. The inner axis is such a run, and the outer one joins the ranks
    that have the same position in each run.
    """

    parent: "tuple[str, ...] | SubAxis"
    run: int
    is_inner: bool = True

    @property
    def outer(self) -> "SubAxis":
        return replace(self, is_inner=False)


@dataclass(frozen=True)
class Subset:
    """Some positions along an axis, such as the pipeline stages that share a weight. Each other rank is alone."""

    parent: tuple[str, ...]
    indices: tuple[int, ...]


Axis = str | tuple[str, ...] | SubAxis | Subset  # A tuple stands for its axes flattened into one.


def family_of(name: str) -> str:
    return "tp" if name.startswith("tp_") else AXES.get(name, name)


def names_in(axis: Axis) -> tuple[str, ...]:
    """The axes or families along which the ranks of one group of `axis` may differ."""
    if isinstance(axis, SubAxis | Subset):
        return names_in(axis.parent)
    return (axis,) if isinstance(axis, str) else axis


@dataclass(frozen=True)
class ParallelDims:
    """An axis that `sizes` lacks has size 1. Within a group, ranks are numbered in rising order, as torch does."""

    sizes: Mapping[str, int]  # Outermost first.
    ranks: Sequence[int] | None = None  # The rank at each point of the grid, in row-major order. None counts up.

    @classmethod
    def of(cls, world_size: int, **degrees: int) -> "ParallelDims":
        """Lay the axes out in the usual order. `dp_shard` takes the ranks that `degrees` leave."""
        if world_size % prod(degrees.values()):
            factors = " x ".join(f"{name} {size}" for name, size in degrees.items() if size > 1)
            raise ConfigError(f"The degrees {factors} do not divide the world size, {world_size}.")
        sizes = {"dp_shard": world_size // prod(degrees.values()), **degrees}
        order = [*AXES, *sizes]
        return cls({name: sizes[name] for name in sorted(sizes, key=order.index)})

    @property
    def world_size(self) -> int:
        return prod(self.sizes.values())

    def resolve(self, axis: Axis) -> list[str]:
        """The axes of `sizes` that `axis` names, or regroups."""
        names = names_in(axis)
        if unknown := [name for name in names if name not in self.sizes and family_of(name) not in AXES.values()]:
            raise KeyError(f"There is no axis {unknown[0]!r}. The axes are {list(AXES)}.")
        return [name for name in self.sizes if name in names or family_of(name) in names]

    def size(self, axis: Axis) -> int:
        """The number of ranks in a group of `axis`."""
        if isinstance(axis, SubAxis):
            return axis.run if axis.is_inner else self.size(axis.parent) // axis.run
        return len(axis.indices) if isinstance(axis, Subset) else prod(self.sizes[name] for name in self.resolve(axis))

    def coordinates(self, rank: int) -> dict[str, int]:
        return dict(zip(self.sizes, self._points[rank], strict=True))

    def rank_at(self, **coordinates: int) -> int:
        """A coordinate that is left out is 0."""
        position = 0
        for name, size in self.sizes.items():
            position = position * size + coordinates.get(name, 0)
        return position if self.ranks is None else self.ranks[position]

    def groups(self, axis: Axis) -> list[list[int]]:
        """The job's ranks, cut into the groups of `axis`."""
        varying = self.resolve(axis)
        is_fixed = [name not in varying for name in self.sizes]
        by_fixed_coordinates: dict[tuple[int, ...], list[int]] = {}
        for rank, point in sorted(self._points.items()):
            fixed = tuple(index for index, keep in zip(point, is_fixed, strict=True) if keep)
            by_fixed_coordinates.setdefault(fixed, []).append(rank)
        return [part for ranks in by_fixed_coordinates.values() for part in _regroup(ranks, axis)]

    @cached_property
    def _points(self) -> dict[int, tuple[int, ...]]:
        points = product(*map(range, self.sizes.values()))
        return dict(zip(self.ranks or range(self.world_size), points, strict=True))


def _regroup(ranks: list[int], axis: Axis) -> list[list[int]]:
    if isinstance(axis, Subset):
        others = [[rank] for index, rank in enumerate(ranks) if index not in axis.indices]
        return [[ranks[index] for index in axis.indices], *others]
    if not isinstance(axis, SubAxis):
        return [ranks]
    parents = _regroup(ranks, axis.parent)
    if axis.is_inner:
        return [each[start : start + axis.run] for each in parents for start in range(0, len(each), axis.run)]
    return [each[start :: axis.run] for each in parents for start in range(axis.run)]


def runs_of(axis: Axis, run: int) -> SubAxis:
    """The ranks of `axis`, cut into runs of `run`."""
    return SubAxis(axis if isinstance(axis, SubAxis) else names_in(axis), run)


def divisors(count: int) -> list[int]:
    return [degree for degree in range(1, count + 1) if count % degree == 0]


def check_degree(subject: str, degree: int, count: int, things: str) -> None:
    """Refuse a degree of parallelism that does not divide `count`, and list those that do."""
    if not isinstance(degree, int) or degree < 1 or count % degree:
        raise ConfigError(
            f"{subject} is {degree!r}, which does not divide the {count} {things}. Use one of {divisors(count)}."
        )
