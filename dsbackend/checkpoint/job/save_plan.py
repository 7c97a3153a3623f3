"""Which rank writes what. Data that several ranks hold is written once for each folder."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_128_hexdigest as digest

from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.contents import BUFFER
from dsbackend.checkpoint.format.shards import WriteItem, write_items
from dsbackend.checkpoint.job.live import TensorState
from dsbackend.checkpoint.job.transaction import Transaction


class Replicas(NamedTuple):
    """The ranks that hold the same data as this one, and see the same folder."""

    position: int  # This rank's among them.
    size: int
    first_rank: int


@dataclass(frozen=True)
class SavePlan:
    """One rank's part of a save."""

    dtypes: dict[WriteItem, str]  # Of every piece that this rank writes, in the order of `select`.
    # By tensor, each of those pieces after the box that this rank holds it in.
    pieces_of: dict[str, list[tuple[WriteItem, WriteItem]]]
    replicas: dict[str, Replicas]  # For each of the fingerprints.

    def select(self, buckets: Iterable[list[TensorState]]) -> Iterator[tuple[WriteItem, torch.Tensor]]:
        """The live values of this rank's pieces."""
        for state in (state for states in buckets for state in states):
            views = {WriteItem(state.info.name, role, view.box): view for role, view in state.views()}
            for held, piece in self.pieces_of.get(state.info.name, ()):
                yield piece, views[held].data.detach()[piece.box.slices(held.box)]


def plan_save(transaction: Transaction, tensors: list[TensorState], fingerprints: dict[str, bytes]) -> SavePlan:
    """Deduplicate the tensors, and find the ranks that have the same bytes as this one for each of `fingerprints`.

    Ranks that hold the same boxes divide their pieces evenly. The values of buffers may differ between such ranks, so
    there the first writes all.
    """
    held: dict[Hashable, list[tuple[WriteItem, str]]] = defaultdict(list)
    for state in tensors:
        for role, view in state.views():
            key: Hashable = BUFFER if state.info.kind == BUFFER else (role, state.info.replica_key)
            held[key].append((WriteItem(state.info.name, role, view.box), dtypes.dtype_name(view.data.dtype, role)))
    contents = {key: repr(boxes).encode() for key, boxes in held.items()} | fingerprints
    digests = [digest(repr(key).encode() + content) for key, content in contents.items()]
    rows = transaction.run(lambda: (transaction.coordinator, digests), _find_replicas)
    replicas = {key: Replicas(*row) for key, row in zip(contents, rows, strict=True)}

    pieces_of: dict[str, list[tuple[WriteItem, WriteItem]]] = {state.info.name: [] for state in tensors}
    dtype_of = {}
    for key, boxes in held.items():
        loads = [(0, position) for position in range(1 if key == BUFFER else replicas[key].size)]
        for box, dtype in boxes:
            for piece in write_items(*box, dtype):
                load, position = loads[0]
                heapq.heapreplace(loads, (load + piece.box.numel, position))
                if position == replicas[key].position:
                    pieces_of[box.name].append((box, piece))
                    dtype_of[piece] = dtype
    in_order = {piece: dtype_of[piece] for pieces in pieces_of.values() for _, piece in pieces}
    return SavePlan(in_order, pieces_of, {key: replicas[key] for key in fingerprints})


def _find_replicas(reports: list[tuple[int, list[str]]]) -> list[Any]:
    positions: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for rank, (coordinator, digests) in enumerate(reports):
        for key in digests:
            positions[coordinator, key][rank] = len(positions[coordinator, key])
    replies = []
    for rank, (coordinator, digests) in enumerate(reports):
        sets = [positions[coordinator, key] for key in digests]
        replies.append([Replicas(ranks[rank], len(ranks), next(iter(ranks))) for ranks in sets])
    return replies
