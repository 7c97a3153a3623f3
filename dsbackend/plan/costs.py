"""What one config costs a rank: memory on the device, the host and the disk, and bytes moved in a step."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dsbackend.device.targets import Tier
from dsbackend.offload.disk import MAX_WRITES_BEHIND
from dsbackend.plan.footprint import BucketBytes, Footprint, Training, footprint_of
from dsbackend.zero.units import Block

# Bytes per second that are typical for one GPU of a recent node. They only put the choices in order.
_NETWORK = 100e9
_BUS = 20e9
_DISK = 2e9
_UPDATE_ON_DEVICE = 1500e9
_UPDATE_ON_HOST = 25e9


class Costs(NamedTuple):
    state: int  # On the device: weights, gradients, masters and optimizer state.
    buffers: int  # On the device: gathered weights, and gradients on their way to the shards.
    host: int
    disk: int
    network_traffic: int  # What ZeRO sends to other ranks.
    bus_traffic: int  # Between device and host, both ways.
    disk_traffic: int
    seconds: float  # For that traffic and the update, at typical speeds.


def costs_of(blocks: Sequence[Block], training: Training) -> Costs:
    trained = {param: 0 for block in blocks for param in block.params if param.requires_grad}
    footprint = footprint_of(blocks, trained, training)
    network = 0
    moved = Counter[Tier]()
    update_seconds = 0.0
    gathers = _gathers_per_step(footprint, training)
    reductions = training.accumulation_steps if training.policy.stage >= 2 else 1
    for bucket in footprint.buckets:
        network += _sent(bucket, training.policy.stage, gathers, reductions)
        moved += _moved(bucket, gathers, reductions)
        update_speed = _UPDATE_ON_DEVICE if bucket.state_target.tier is Tier.DEVICE else _UPDATE_ON_HOST
        update_seconds += (2 * bucket.optimizer + bucket.gradient) / update_speed
    return Costs(
        state=footprint.on(Tier.DEVICE),
        buffers=_device_buffers(footprint, training),
        host=footprint.on(Tier.HOST) + _disk_buffers(footprint),
        disk=footprint.on(Tier.DISK),
        network_traffic=network,
        bus_traffic=moved[Tier.HOST],
        disk_traffic=moved[Tier.DISK],
        seconds=network / _NETWORK + moved[Tier.HOST] / _BUS + moved[Tier.DISK] / _DISK + update_seconds,
    )


def _gathers_per_step(footprint: Footprint, training: Training) -> float:
    """At stage 3, for the average unit. What is cached or in the root is gathered once for both passes."""
    total = sum(bucket.full for bucket in footprint.buckets)
    cached = _cached_bytes(footprint, training)
    kept = min(cached + sum(bucket.full for bucket in footprint.units[0]), total)
    if cached and kept == total:
        return 1
    return training.accumulation_steps * (2 - kept / max(total, 1))


def _sent(bucket: BucketBytes, stage: int, gathers: float, reductions: int) -> int:
    """An all-reduce sends as much as a reduce-scatter and an all-gather together."""
    if stage == 3:
        gathered = bucket.full * gathers
    elif stage == 0:
        gathered = bucket.reduced
    else:
        gathered = bucket.full if bucket.reduced else 0  # Frozen weights never change.
    return int((bucket.reduced * reductions + gathered) * (bucket.num_ranks - 1) / bucket.num_ranks)


def _moved(bucket: BucketBytes, gathers: float, reductions: int) -> Counter[Tier]:
    """The bytes that cross the bus, under HOST, and those read from and written to the disk."""
    weight_tier = bucket.weight_target.tier
    state_tier = bucket.state_target.tier
    moved = Counter[Tier]()
    if weight_tier is not Tier.DEVICE:
        moved[Tier.HOST] += int(bucket.weights * gathers)
    if weight_tier is Tier.DISK:
        moved[Tier.DISK] += int(bucket.weights * gathers) + bucket.updated
    if (weight_tier is Tier.DEVICE) != (state_tier is Tier.DEVICE):
        moved[Tier.HOST] += bucket.updated
    if state_tier is not Tier.DEVICE:
        # Every micro-batch stores the sum so far, and all but the first fetch it.
        moved[Tier.HOST] += bucket.gradient * (2 * reductions - 1)
    if state_tier is Tier.DISK:
        moved[Tier.DISK] += 2 * (bucket.gradient * reductions + bucket.optimizer)
    return moved


def _device_buffers(footprint: Footprint, training: Training) -> int:
    root, *others = [sum(bucket.full for bucket in unit) for unit in footprint.units]
    largest = max(others, default=0)
    # Autograd's gradients of one unit, and two packed buckets that are being reduced.
    reduced = sorted((bucket.reduced for bucket in footprint.buckets), reverse=True)
    gradients = max(root, largest) + sum(reduced[:2])
    if training.policy.stage < 3:
        return gradients
    ahead = max(largest, training.policy.prefetch_numel * _itemsize(training))
    return gradients + root + min(largest + ahead + _cached_bytes(footprint, training), sum(others))


def _disk_buffers(footprint: Footprint) -> int:
    """The shard that is being updated, the next that is being read, and the writes that are behind."""
    on_disk = [
        (bucket.gradient + bucket.optimizer) * (bucket.state_target.tier is Tier.DISK)
        + bucket.weights * (bucket.weight_target.tier is Tier.DISK)
        for bucket in footprint.buckets
    ]
    num_shards = 2 + MAX_WRITES_BEHIND // 4  # A shard is four writes: master, two states and weights.
    return sum(sorted(on_disk, reverse=True)[:num_shards])


def _cached_bytes(footprint: Footprint, training: Training) -> int:
    return min(training.policy.cache_numel * _itemsize(training), sum(bucket.full for bucket in footprint.buckets))


def _itemsize(training: Training) -> int:
    return 4 if training.config.model_dtype == "float32" else 2
