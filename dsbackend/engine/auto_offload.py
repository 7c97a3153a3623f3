"""`"offload": "auto"`: keep as much state on the device as a measured step leaves room for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from dsbackend.device.memory import Memory
from dsbackend.device.targets import DEVICE, OffloadTarget, Tier
from dsbackend.distributed import control
from dsbackend.errors import ConfigError
from dsbackend.log import logger
from dsbackend.observe.units import size_to_string
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.policy import Policy

_DEFAULT_SHARE = 0.9  # Of the device; the rest is for fragmentation and for libraries such as NCCL.
_HEADROOM = 0.03  # Of the budget, left free so that a slightly larger batch moves nothing.


class _Piece(NamedTuple):
    """A bucket's weights or a shard's optimizer state, which moves as a whole."""

    nbytes: int
    is_on_device: bool
    move: Callable[[OffloadTarget], None]
    away: OffloadTarget


class AutoOffload:
    """Decides which state stays on the device.

    The activations' size is unknown until a step has run, so the first step runs with the state offloaded. Then what
    fits moves to the device. If a later step goes over the budget, the excess is offloaded again. The ranks of a
    data-parallel group decide together, because where the state is decides when they communicate.
    """

    def __init__(self, budget: int | None, memory: Memory) -> None:
        self.budget = budget or int(memory.capacity() * _DEFAULT_SHARE)
        self._state_away = self._weights_away = DEVICE
        self._is_placed = self._has_warned = False

    def first_policy(self, policy: Policy, weights_fit: bool) -> Policy:
        """The config's offload sections, if it has any, say where state goes. By default that is the host."""
        if policy.offloaded_share != 1:
            raise ConfigError(
                f"offload_optimizer.ratio is {policy.offloaded_share}, but automatic offload chooses the share itself. "
                "Remove the ratio, or dsbackend.offload and dsbackend.offload_budget."
            )
        self._state_away = OffloadTarget(Tier.HOST) if policy.state_target.tier is Tier.DEVICE else policy.state_target
        self._weights_away = self._state_away if policy.weight_target.tier is Tier.DEVICE else policy.weight_target
        weight_target = DEVICE if weights_fit or policy.stage < 3 else self._weights_away
        return replace(policy, weight_target=weight_target, state_target=self._state_away, offloaded_share=1.0)

    def review(self, optimizer: ShardedOptimizer) -> None:
        """Call it after each update. While nothing has to move, it costs one all-reduce of a flag on the host."""
        memory, group = optimizer.runtime.memory, optimizer.runtime.mesh.data
        if optimizer.overflow and not self._is_placed:
            return  # The update was skipped, so a client's optimizer has not made its state yet.
        peak = memory.peak()
        if self._is_placed and not control.all_reduce_flags(group, peak > self.budget, 1, "automatic offload"):
            return
        pieces = self._pieces(optimizer)
        ours = [int(self.budget * (1 - _HEADROOM)) - peak, [piece.nbytes for piece in pieces]]
        rooms, sizes = zip(*control.all_gather_json(group, ours, "automatic offload"), strict=True)
        pieces = [piece._replace(nbytes=max(size)) for piece, *size in zip(pieces, *sizes, strict=True)]

        room, has_moved = min(rooms), False
        is_over = room < 0
        for piece in reversed(pieces) if is_over else pieces:
            if is_over and piece.is_on_device and room < 0:
                piece.move(piece.away)
                room, has_moved = room + piece.nbytes, True
            elif not is_over and not piece.is_on_device and piece.nbytes <= room:
                piece.move(DEVICE)
                room, has_moved = room - piece.nbytes, True
        if has_moved:
            optimizer.update.after_move()
            memory.trim()
        memory.reset_peak()
        if optimizer.runtime.mesh.world.rank == 0:
            self._report(optimizer, peak, room, has_moved)
        self._is_placed = True

    def _pieces(self, optimizer: ShardedOptimizer) -> list[_Piece]:
        """List what can move, with what gains most from staying on the device first.

        Offloaded weights are copied in every pass, so they lead. Optimizer state follows in the order of the shards,
        because backward finishes with the first shards and leaves no computation to overlap their copies.
        """
        runtime = optimizer.runtime

        def move_weights(bucket: Bucket, target: OffloadTarget) -> None:
            bucket.move_weights(target)
            if shard := optimizer.shard_of(bucket):
                shard.move(shard.gradient.target)

        pieces = [
            _Piece(bucket.weights.nbytes, bucket.weights.on_device, partial(move_weights, bucket), self._weights_away)
            for bucket in runtime.buckets
            if bucket.is_sharded
        ]
        pieces += [
            _Piece(optimizer.update.nbytes(shard), shard.target.tier is Tier.DEVICE, shard.move, self._state_away)
            for shard in optimizer.shards
        ]
        return [piece for piece in pieces if runtime.memory.resolve(piece.away) != DEVICE]

    def _report(self, optimizer: ShardedOptimizer, peak: int, room: int, has_moved: bool) -> None:
        pieces = self._pieces(optimizer)
        figures = f"a step took {size_to_string(peak)} of a budget of {size_to_string(self.budget)}"
        if has_moved or not self._is_placed:
            away = sum(piece.nbytes for piece in pieces if not piece.is_on_device)
            logger.info(f"automatic offload: {figures}; {size_to_string(away)} of state per rank is now offloaded")
        if room < -self.budget * _HEADROOM and not self._has_warned:
            self._has_warned = True
            way_out = "a smaller micro-batch, activation checkpointing or a higher ZeRO stage"
            advice = way_out if pieces else 'offload_optimizer on "nvme", since the host is the device here'
            logger.warning(f"Automatic offload has nothing left to move, and {figures}. Use {advice}.")
