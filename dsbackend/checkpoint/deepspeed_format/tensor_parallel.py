"""Joining the shards of DeepSpeed's tensor-parallel ranks, by the rules that its model file records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from dsbackend.checkpoint.format import boxes
from dsbackend.checkpoint.format.contents import BUFFER, Array, Checkpoint
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box, Shape

Move = tuple[Box, Shape]  # A box of a rank's shard, and its offsets in the full tensor.
Rule = tuple[Shape, list[list[Move]]]  # The full shape, and each rank's moves.

_WAY_OUT = "Convert the checkpoint with DeepSpeed's ds_to_universal, and use the result."


def to_full_tensors(parts: list[Checkpoint], info: dict[str, Any]) -> None:
    """Move each rank's pieces to their places in the full tensors. `parts` has one entry per tensor-parallel rank."""
    for name in parts[0].tensors:
        shape, moves = _rule(name, [part.tensors[name].shape for part in parts], parts[0].tensors[name].kind, info)
        for part, rank_moves in zip(parts, moves, strict=True):
            move_tensor(part, name, shape, rank_moves)


def move_tensor(part: Checkpoint, name: str, shape: Shape, moves: list[Move]) -> None:
    tensor = part.tensors[name]
    if tensor.unsharded and shape != tensor.shape:
        part.unusable_optimizer = f"{part.path} has state for slices of {name!r} that is not elementwise."
    arrays = {role: _move(array, shape, moves) for role, array in tensor.arrays.items() if role not in tensor.unsharded}
    part.tensors[name] = replace(tensor, shape=shape, arrays=tensor.arrays | arrays)


def _move(array: Array, shape: Shape, moves: list[Move]) -> Array:
    moved = Array(array.dtype, shape)
    full = Box.full(shape)
    for local, offsets in moves:
        shift = [new - old for new, old in zip(offsets, local.offsets, strict=True)]
        for piece in array.pieces:
            common = piece.box.intersect(local)
            if common and (box := _shift(common, shift).intersect(full)):  # Padding of the vocabulary falls outside.
                moved.pieces.append(piece._replace(box=box, stored=_shift(piece.box, shift)))
    return moved


def _shift(box: Box, shift: list[int]) -> Box:
    return Box(tuple(offset + step for offset, step in zip(box.offsets, shift, strict=True)), box.sizes)


def _rule(name: str, shapes: list[Shape], kind: str, info: dict[str, Any]) -> Rule:
    def match(patterns: Any) -> str | None:
        return next((pattern for pattern in patterns or () if re.match(pattern, name)), None)

    affine = info.get("affine_map") or {}
    if affine.get("version", 1) > 1:
        raise CheckpointError(f"The tensor-parallel map has version {affine['version']}, which is too new. {_WAY_OUT}")
    if pattern := match(affine.get("params")):
        return _affine_rule(name, affine["params"][pattern], shapes)
    if match(info.get("parameter_to_average_patterns")) or match(info.get("autotp_unsupported_parameter_patterns")):
        raise CheckpointError(f"The tensor-parallel slices of {name!r} are not parts of one tensor. {_WAY_OUT}")
    if kind == BUFFER or not shapes[0] or match(info.get("tp_replicated_parameter_patterns")):
        return shapes[0], [[(Box.full(shapes[0]), (0,) * len(shapes[0]))], *([] for _ in shapes[1:])]

    dim = 1 if match(info.get("parameter_with_row_parallelism_patterns")) else 0
    widths = [[shape[dim] for shape in shapes]]
    if match(info.get("parameter_with_2_sub_params_cat_dim_0")):
        widths = [[shape[0] // 2 for shape in shapes]] * 2
    for fused in info.get("parameter_with_sub_params") or ():
        if pattern := match(fused["patterns"]):
            dim = fused["partition_dim"]
            sizes = fused["shape"][dim]
            if not isinstance(sizes, tuple | list):  # A count of equal parts.
                sizes = [shapes[0][dim] * len(shapes) // sizes] * sizes
            even = [[size // len(shapes)] * len(shapes) for size in sizes]
            widths = (info.get("sub_param_shard_widths") or {}).get(pattern, even)
    shape, moves = _concatenation(name, shapes, dim, widths)
    if match(info.get("vocabulary_parameter_patterns")) and info.get("original_vocab_size"):
        shape = (min(shape[0], info["original_vocab_size"]), *shape[1:])
    return shape, moves


def _concatenation(name: str, shapes: list[Shape], dim: int, widths: list[list[int]]) -> Rule:
    """`widths[part][rank]`: the full tensor holds the first part of every rank, then the second, and so on."""
    moves: list[list[Move]] = [[] for _ in shapes]
    used = [0] * len(shapes)
    position = 0
    for part in widths:
        for rank, width in enumerate(part):
            local = boxes.narrow(Box.full(shapes[rank]), dim, used[rank], used[rank] + width)
            moves[rank].append((local, boxes.narrow(local, dim, position, position + width).offsets))
            used[rank] += width
            position += width
    if used != [shape[dim] for shape in shapes]:
        raise CheckpointError(f"The recorded widths of {name!r} do not add up to its slices. {_WAY_OUT}")
    return boxes.narrow(Box.full(shapes[0]), dim, 0, position).sizes, moves


def _affine_rule(name: str, entry: dict[str, Any], shapes: list[Shape]) -> Rule:
    full = tuple(entry["logical_shape"])
    moves: list[list[Move]] = [[] for _ in shapes]
    for rank, described in entry["ranks"].items():
        for piece in described["pieces"]:
            if piece.get("scale", 1) != 1:
                raise CheckpointError(f"The tensor-parallel slices of {name!r} are scaled. {_WAY_OUT}")
            moves[int(rank)] += _strided_moves(
                name, piece["shape"], piece["source"], piece["dest"], full, shapes[int(rank)]
            )
    return full, moves


def _strided_moves(
    name: str, sizes: Sequence[int], source: Sequence[Any], target: Sequence[Any], full: Shape, local: Shape
) -> Iterator[Move]:
    """`source` and `target` are each an offset and strides, into the full tensor and into the shard."""
    if not prod(sizes):
        return
    if len(sizes) > len(full):  # A view with more dimensions, such as (3, heads, width) of a fused weight.
        for index in range(sizes[0]):
            inner = [(offset + index * strides[0], strides[1:]) for offset, strides in (source, target)]
            yield from _strided_moves(name, sizes[1:], inner[0], inner[1], full, local)
        return
    corners = []
    for (offset, strides), shape in ((source, full), (target, local)):
        natural = boxes.strides_of(shape)
        if len(sizes) != len(shape) or any(n > 1 and a != b for n, a, b in zip(sizes, strides, natural, strict=True)):
            raise CheckpointError(f"The tensor-parallel slices of {name!r} are not boxes of it. {_WAY_OUT}")
        corners.append(tuple(int(index) for index in np.unravel_index(offset, shape)))
    yield Box(corners[1], tuple(sizes)), corners[0]
