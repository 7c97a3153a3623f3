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


class _Movable(NamedTuple):
    """A bucket's weights or a shard's optimizer state, which moves as a whole."""

    nbytes: int
    is_on_device: bool
    move: Callable[[OffloadTarget], None]
    offload_target: OffloadTarget


class AutoOffload:
    """Decides which state stays on the device.

    The activations' size is unknown until a step has run, so the first step runs with the state offloaded. Then what
    fits moves to the device. If a later step goes over the budget, the excess is offloaded again. The ranks of a
    data-parallel group decide together, because where the state is decides when they communicate.
    """

    def __init__(self, budget: int | None, memory: Memory) -> None:
        self.budget = budget or int(memory.capacity() * _DEFAULT_SHARE)
        self._state_target = self._weight_target = DEVICE
        self._has_measured = self._has_warned = False

    def first_policy(self, policy: Policy, weights_fit: bool) -> Policy:
        """The config's offload sections, if it has any, say where state goes. By default that is the host."""
        if policy.offloaded_share != 1:
            raise ConfigError(
                f"offload_optimizer.ratio is {policy.offloaded_share}, but automatic offload chooses the share itself. "
                "Remove the ratio, or dsbackend.offload and dsbackend.offload_budget."
            )
        self._state_target = (
            OffloadTarget(Tier.HOST) if policy.state_target.tier is Tier.DEVICE else policy.state_target
        )
        self._weight_target = self._state_target if policy.weight_target.tier is Tier.DEVICE else policy.weight_target
        weight_target = DEVICE if weights_fit or policy.stage < 3 else self._weight_target
        return replace(policy, weight_target=weight_target, state_target=self._state_target, offloaded_share=1.0)

    def review(self, optimizer: ShardedOptimizer) -> None:
        """Call it after each update. While nothing has to move, it costs one all-reduce of a flag on the host."""
        memory = optimizer.runtime.memory
        group = optimizer.runtime.mesh.data
        if optimizer.overflow and not self._has_measured:
            return  # The update was skipped, so the user's optimizer has not made its state yet.
        peak = memory.peak()
        if self._has_measured and not control.all_reduce_flags(group, peak > self.budget, 1, "automatic offload"):
            return
        movables = self._movables(optimizer)
        ours = [int(self.budget * (1 - _HEADROOM)) - peak, [movable.nbytes for movable in movables]]
        rooms, sizes = zip(*control.all_gather_json(group, ours, "automatic offload"), strict=True)
        movables = [movable._replace(nbytes=max(size)) for movable, *size in zip(movables, *sizes, strict=True)]

        room = min(rooms)
        has_moved = False
        is_over = room < 0
        for movable in reversed(movables) if is_over else movables:
            if is_over and movable.is_on_device and room < 0:
                movable.move(movable.offload_target)
                room = room + movable.nbytes
                has_moved = True
            elif not is_over and not movable.is_on_device and movable.nbytes <= room:
                movable.move(DEVICE)
                room = room - movable.nbytes
                has_moved = True
        if has_moved:
            optimizer.update.after_move()
            memory.trim()
        memory.reset_peak()
        if optimizer.runtime.mesh.world.rank == 0:
            self._report(optimizer, peak, room, has_moved)
        self._has_measured = True

    def _movables(self, optimizer: ShardedOptimizer) -> list[_Movable]:
        """List what can move, with what gains most from staying on the device first.

        Offloaded weights are copied in every pass, so they lead. Optimizer state follows in the order of the shards,
        because backward finishes with the first shards and leaves no computation to overlap their copies.
        """
        runtime = optimizer.runtime

        def move_weights(bucket: Bucket, target: OffloadTarget) -> None:
            bucket.move_weights(target)
            if shard := optimizer.shard_of(bucket):
                shard.move(shard.gradient.target)

        movables = [
            _Movable(
                bucket.weights.nbytes, bucket.weights.on_device, partial(move_weights, bucket), self._weight_target
            )
            for bucket in runtime.buckets
            if bucket.is_sharded
        ]
        movables += [
            _Movable(optimizer.update.nbytes(shard), shard.target.tier is Tier.DEVICE, shard.move, self._state_target)
            for shard in optimizer.shards
        ]
        return [movable for movable in movables if runtime.memory.resolve(movable.offload_target) != DEVICE]

    def _report(self, optimizer: ShardedOptimizer, peak: int, room: int, has_moved: bool) -> None:
        movables = self._movables(optimizer)
        figures = f"a step took {size_to_string(peak)} of a budget of {size_to_string(self.budget)}"
        if has_moved or not self._has_measured:
            offloaded = sum(movable.nbytes for movable in movables if not movable.is_on_device)
            logger.info(f"automatic offload: {figures}; {size_to_string(offloaded)} of state per rank is now offloaded")
        if room < -self.budget * _HEADROOM and not self._has_warned:
            self._has_warned = True
            way_out = "a smaller micro-batch, activation checkpointing or a higher ZeRO stage"
            advice = way_out if movables else 'offload_optimizer on "nvme", since the host is the device here'
            logger.warning(f"Automatic offload has nothing left to move, and {figures}. Use {advice}.")
