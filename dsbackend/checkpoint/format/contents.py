"""What a checkpoint holds, whoever wrote it: named tensors whose values lie in pieces of files.

Our format, DeepSpeed's layouts and plain safetensors weights all open as a `Checkpoint`, so one reader serves the
engine and the tool. Opening reads no tensor data.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsbackend.checkpoint.format import boxes, dtypes
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box, Shape

# A tensor has one array per role. Any role besides these is a name from the optimizer's state.
WEIGHT, MASTER, GRADIENT = "weight", "master", "param.grad"
OWN_ROLES = (WEIGHT, MASTER, GRADIENT)
TRAINED, FROZEN, BUFFER = "trained", "frozen", "buffer"
TIED = "tied_modules."  # How the names of a pipeline's tied layers start.
# The entries of `job` that DeepSpeed's model files have too, under the same names.
COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# State that torch's optimizers keep as tensors without dimensions. For a parameter without any, only the name tells.
TORCH_SCALARS = ("step", "mu_product", "eta", "mu")
# What `job["loss_scaler"]` holds when the scale is dynamic, under DeepSpeed's names.
LOSS_SCALER_DEFAULTS = {
    "cur_scale": 2.0**16,
    "cur_iter": 0,
    "last_overflow_iter": -1,
    "cur_hysteresis": 2,
    "scale_window": 1000,
    "min_scale": 1,
    "delayed_shift": 2,
    "consecutive_hysteresis": False,
}

_BLOCK = re.compile(r"(?:.*?\.)??\d+(?=\.)")


class ZipMember(NamedTuple):
    offset: int
    size: int
    crc32: int


class File(NamedTuple):
    path: Path
    size: int
    header_size: int = 0
    header_checksum: str | None = None
    # A torch.save file has one checksum per storage and none per piece, so it appears once for each storage.
    member: ZipMember | None = None
    mtime_ns: int = 0  # At opening, for files of other formats, which a later save overwrites in place.


class Piece(NamedTuple):
    """One box of an array, stored in row-major order from `offset` on."""

    box: Box
    source: File | bytes
    offset: int
    checksum: str | None = None
    # If the bytes hold a larger box, of which only `box` counts. Only DeepSpeed's fused tensor-parallel weights do.
    stored: Box | None = None


@dataclass
class Array:
    """Where pieces overlap they are copies, and the first one counts."""

    dtype: str
    shape: Shape
    pieces: list[Piece] = field(default_factory=list)

    @classmethod
    def of_bytes(cls, data: bytes) -> "Array":
        array = cls("uint8", (len(data),))
        array.add(Box.full(array.shape), data, 0)
        return array

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * dtypes.itemsize(self.dtype)

    def add(self, box: Box, source: File | bytes, offset: int) -> int:
        """Add a box of any size that has no checksum. Returns the offset of its end."""
        itemsize = dtypes.itemsize(self.dtype)
        for part in boxes.cut(box, itemsize):
            self.pieces.append(Piece(part, source, offset))
            offset += part.numel * itemsize
        return offset

    def near(self, box: Box) -> list[Piece]:
        """The pieces that share rows with `box`. Call it only once all pieces have been added."""
        if len(self.pieces) < 8 or not self.shape:
            return self.pieces
        starts, stops = self._rows
        hits = (starts < box.offsets[0] + box.sizes[0]) & (stops > box.offsets[0])
        return [self.pieces[index] for index in np.flatnonzero(hits)]

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array([piece.box.offsets[0] for piece in self.pieces])
        return starts, starts + [piece.box.sizes[0] for piece in self.pieces]


@dataclass
class SavedTensor:
    shape: Shape
    dtype: str  # In the model. DeepSpeed's stage 3 stores only masters, so there may be no array of this dtype.
    kind: str
    aliases: list[str] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    # The rest of the optimizer's state for this tensor.
    scalars: dict[str, Any] = field(default_factory=dict)
    unsharded: set[str] = field(default_factory=set)  # The roles that are not elementwise.
    record: str | None = None  # The record that holds any state that is neither a tensor nor a number.
    is_packed: bool = False  # Whether it is part of a 4-bit weight, which no merge may cast. It is not stored.

    @property
    def best(self) -> Array:
        """The most precise copy of the weights."""
        return self.arrays.get(MASTER) or self.arrays[WEIGHT]

    def weights_for(self, dtype: str) -> Array:
        """The copy to fill a model of this dtype from."""
        weight = self.arrays.get(WEIGHT)
        return weight if weight and weight.dtype == dtype else self.best

    @property
    def state_roles(self) -> list[str]:
        return [role for role in self.arrays if role not in OWN_ROLES]


@dataclass
class SavedGroup:
    """One of the optimizer's parameter groups."""

    index: int
    settings: dict[str, Any]
    params: list[str]


class Record(NamedTuple):
    """Nested Python values, as `records.pack` stores them."""

    data: Array
    pickled: Array | None = None


@dataclass
class Checkpoint:
    path: Path
    format: str
    save_id: str = ""
    # How the files divide the state: world_size, zero_stage and the degree of each kind of parallelism.
    layout: dict[str, int] = field(default_factory=dict)
    # Counters, the loss scaler and other small facts about the job; docs/checkpoint-format.md lists them.
    job: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, SavedTensor] = field(default_factory=dict)
    groups: list[SavedGroup] = field(default_factory=list)
    records: dict[str, Record] = field(default_factory=dict)
    # Why the optimizer's state in a foreign checkpoint cannot be read. Callers that want only weights carry on.
    unusable_optimizer: str | None = None
    saved_at: int = 0  # In nanoseconds since 1970, or 0 if it was not recorded.

    @property
    def has_optimizer_record(self) -> bool:
        """Whether the optimizer has state that belongs to no parameter, or wraps other optimizers."""
        return any(name.startswith("optimizer-") for name in self.records)

    def require_optimizer(self) -> None:
        if self.unusable_optimizer:
            raise CheckpointError(self.unusable_optimizer)

    def drop_optimizer(self) -> None:
        self.groups, self.unusable_optimizer = [], None
        self.job.pop("accumulation", None)
        self.records = {name: record for name, record in self.records.items() if not name.startswith("optimizer-")}
        for tensor in self.tensors.values():
            tensor.arrays = {role: array for role, array in tensor.arrays.items() if role in (WEIGHT, MASTER)}
            tensor.scalars, tensor.unsharded, tensor.record = {}, set(), None

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """Every array, with a label for messages."""
        for name, tensor in self.tensors.items():
            for role, array in tensor.arrays.items():
                yield label(name, role), array
        for name, record in self.records.items():
            yield from ((f"the record {name!r}", array) for array in record if array is not None)

    def files(self) -> list[File]:
        sources = (piece.source for _, array in self.arrays() for piece in array.pieces)
        return list(dict.fromkeys(source for source in sources if isinstance(source, File)))

    def names(self) -> dict[str, str]:
        """Every name in the model's state dict, and the name under which its tensor is stored."""
        return {alias: name for name, tensor in self.tensors.items() for alias in (name, *tensor.aliases)}


def is_unnamed(checkpoint: Checkpoint) -> bool:
    """Whether its optimizer's state was stored by position alone."""
    return checkpoint.format == "deepspeed" and checkpoint.layout["zero_stage"] == 0


def is_in_model_order(checkpoint: Checkpoint) -> bool:
    """Whether the tensors are listed as in the model's state dict. Stages and experts are joined in another order."""
    ranks = checkpoint.job.get("ranks")
    if ranks is None:
        return bool(checkpoint.job.get("in_model_order"))
    return ranks.get("pipeline", 1) == 1 and not any("deepspeed_moe." in name for name in checkpoint.tensors)


def block_of(name: str) -> str:
    """The numbered module that a tensor is in, such as "model.layers.3", or ""."""
    match = _BLOCK.match(name)
    return match[0] if match else ""


def original_name(name: str) -> str:
    """Undo `copy_name`."""
    return re.sub(r"\.copy_\d+$", "", name) if name.startswith(TIED) else name


def label(name: str, role: str) -> str:
    return repr(name) if role == WEIGHT else f"the {role} of {name!r}"


def some(names: list[str], limit: int = 5) -> str:
    """A list for a message, cut short if it is long."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
