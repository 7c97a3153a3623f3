"""`ShardingSpec`: how a parameter is laid out on the mesh, before ZeRO shards it over the ranks with equal values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dsbackend.sharding.dims import DATA, Axis, ParallelDims, SubAxis, family_of, names_in
from dsbackend.sharding.layout import Shape


@dataclass(frozen=True)
class Shard:
    """Each rank of the axis holds one part along `dim`. A fused weight has `sections`, each sharded by itself."""

    dim: int
    sections: tuple[int, ...] = ()


@dataclass(frozen=True)
class Partial:
    """Each rank of the axis holds a copy and a part of its gradient, so the gradients are summed.

    Ranks of different pipeline stages have different models, and recognise their copies by the name in `tie`.
    """

    tie: str = ""


@dataclass(frozen=True)
class Owned:
    """Each rank of the axis holds another tensor in this one's place, as with experts."""


Placement = Shard | Partial | Owned


@dataclass(frozen=True)
class ShardingSpec:
    """A tensor is replicated on every axis that `placements` does not name."""

    global_name: str | None = None  # In the full model, where that is not its name on this rank.
    global_shape: Shape | None = None  # Given with any `Shard`.
    placements: Mapping[Axis, Placement] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()  # The further global names of a tied tensor, of which this rank may use none.

    def placed(self, axis: Axis, placement: Placement) -> "ShardingSpec":
        return replace(self, placements={**self.placements, axis: placement})

    @property
    def shards(self) -> dict[Axis, Shard]:
        return {axis: placement for axis, placement in self.placements.items() if isinstance(placement, Shard)}

    @property
    def partial_axes(self) -> list[Axis]:
        return [axis for axis, placement in self.placements.items() if isinstance(placement, Partial)]

    @property
    def tie(self) -> str:
        return "".join(placement.tie for placement in self.placements.values() if isinstance(placement, Partial))

    @property
    def is_tensor_parallel(self) -> bool:
        """Whether the tensor-parallel ranks hold different values."""
        differing = (axis for axis, placement in self.placements.items() if not isinstance(placement, Partial))
        return any(family_of(name) == "tp" for axis in differing for name in names_in(axis))

    @property
    def expert_axis(self) -> SubAxis | None:
        """The data-parallel ranks that hold other experts in this tensor's place."""
        return next((axis for axis in self.placements if isinstance(axis, SubAxis) and "dp" in names_in(axis)), None)

    @property
    def zero_axis(self) -> Axis:
        """The ranks that hold the same values and average their gradients. For an expert they are only some."""
        return axis.outer if (axis := self.expert_axis) else DATA

    @property
    def bucket_key(self) -> object:
        """Parameters can share a bucket if this is equal: the same ranks then reduce and count their gradients."""
        return frozenset(self.placements), tuple(self.partial_axes), self.tie

    def copy_axes(self, dims: ParallelDims) -> list[Axis]:
        """The model-parallel axes along which all ranks hold these same values."""
        named = {name for axis in self.placements for name in dims.resolve(axis)}
        return [*self.partial_axes, *(name for name in dims.resolve("tp") if name not in named)]

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardingSpec":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardingSpec, ()  # Another process may have another mesh.


_REPLICATED = ShardingSpec()
_MEGATRON_SHARD = ShardingSpec(placements={"tp": Owned()})


def spec_of(tensor: object) -> ShardingSpec:
    if spec := getattr(tensor, "ds_sharding_spec", None):
        return spec
    # Megatron marks its shards with one of these attributes.
    is_shard = getattr(tensor, "tensor_model_parallel", False) or getattr(tensor, "model_parallel", False)
    return _MEGATRON_SHARD if is_shard else _REPLICATED


def set_spec(tensor: object, spec: ShardingSpec) -> None:
    vars(tensor)["ds_sharding_spec"] = spec


def set_global_name(tensor: object, name: str, *aliases: str) -> None:
    set_spec(tensor, replace(spec_of(tensor), global_name=name, aliases=aliases))


def copy_name(name: str, number: int) -> str:
    """The name of a later stage's copy of what a tied layer does not tie. `number` counts the stages that have it."""
    return f"{name}.copy_{number}"
