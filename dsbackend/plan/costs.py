"""What ZeRO costs a rank: memory on the device, the host and the disk, and the bytes and seconds of what it moves."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from dsbackend.device.targets import Tier
from dsbackend.offload.disk import MAX_WRITES_BEHIND
from dsbackend.plan.footprint import BucketBytes, Footprint, Training
from dsbackend.plan.hardware import Hardware
from dsbackend.plan.transfers import Ranks, Transfer
from dsbackend.zero.quantized_gradients import GRADIENT_BITS
from dsbackend.zero.quantized_weights import WEIGHT_BITS
from dsbackend.zero.units import LARGE_NUMEL

_NONE = Transfer()
_SCALE_BITS = 0.25  # A quantized element's share of its block's scale.
_COPY_OVERLAP = 0.9  # Copies to and from the host have engines of their own.
# The host's work for a bucket, in operators' worth: its hooks, its views and the start of its collective.
_CALLS_TO_GATHER = 12
_CALLS_TO_REDUCE = 20
_CALLS_TO_UPDATE = 15


class Memory(NamedTuple):
    state: int  # On the device: weights, gradients, masters and optimizer state.
    gathered: int  # On the device: stage 3's gathered weights,
    in_flight: int  # and gradients on their way to the shards.
    host: int
    disk: int
    gradients: int  # The part of `state` that only a backward makes.
    packing: int  # The part of `in_flight` that is made only once a unit's activations are gone.
    edge_gradients: int  # Of the largest unit, which is usually the head, and so among the first in backward.

    @property
    def buffers(self) -> int:
        return self.gathered + self.in_flight


class Traffic(NamedTuple):
    """Bytes in a step."""

    network: int  # What ZeRO sends to other ranks.
    bus: int  # Between device and host, both ways.
    disk: int


@dataclass
class Seconds:
    """Of all buckets together."""

    gather: Transfer = _NONE  # Stage 3's, once each.
    reduce: Transfer = _NONE
    after: float = 0  # Between the last backward and the next forward: shard groups' exchange, and the new weights.
    ahead: Transfer = _NONE  # The new weights, if they are gathered during the next forward.
    fetch: Transfer = _NONE  # Of offloaded weights, once each.
    store: Transfer = _NONE  # Of offloaded gradients, one way.
    packing: float = 0  # On the device, for a reduction.
    update: float = 0
    offloaded_update: float = 0
    host_gather: float = 0
    host_reduce: float = 0
    gathered_again: float = 0  # The share of the weights that backward does not find gathered.
    stays_gathered: bool = False  # Whether all of them fit in the cache.
    edge: float = 0  # The share of a pass's collectives that has nothing to overlap with: the first, or the last.


def memory_of(footprint: Footprint, training: Training) -> Memory:
    policy = training.policy
    root, *others = [sum(bucket.full for bucket in unit if bucket.is_sharded) for unit in footprint.units]
    largest = max(others, default=0)
    usual = sorted(others)[len(others) // 2] if others else 0
    ahead = max(usual, policy.prefetch_numel * _itemsize(training))
    gathered = root + min(largest + ahead + _cached_bytes(footprint, training), sum(others))
    if all(bucket.num_ranks == 1 and bucket.weight_target.tier is Tier.DEVICE for bucket in footprint.buckets):
        gathered = 0  # A lone rank's shard is the weight.
    # Autograd's gradients of one unit, and the packed buckets that are being reduced: two, or more small ones.
    own = max(sum(bucket.full for bucket in unit if bucket.reduced) for unit in footprint.units)
    reduced = sorted((bucket.reduced for bucket in footprint.buckets if bucket.num_ranks > 1), reverse=True)
    packed = max(sum(reduced[:2]), min(sum(reduced), 2 * LARGE_NUMEL * _itemsize(training)))
    packed = min(packed, max([policy.reduce_numel * _itemsize(training), *reduced]))
    on_device = [bucket for bucket in footprint.buckets if bucket.state_target.tier is Tier.DEVICE]
    return Memory(
        state=footprint.on(Tier.DEVICE),
        gathered=gathered,
        in_flight=own + packed,
        host=footprint.on(Tier.HOST) + _disk_buffers(footprint),
        disk=footprint.on(Tier.DISK),
        gradients=sum(bucket.gradient for bucket in on_device),
        packing=sum(reduced[:1]),
        edge_gradients=own,
    )


def traffic_of(footprint: Footprint, training: Training) -> Traffic:
    again, stays_gathered = _regathering(footprint, training)
    gathers = 1 if stays_gathered else training.accumulation_steps * (1 + again)
    reductions = training.accumulation_steps if training.policy.stage >= 2 else 1
    network = 0.0
    moved = Counter[Tier]()
    for bucket in footprint.buckets:
        if bucket.is_sharded:
            gathered = bucket.full * gathers
        else:  # An all-reduce sends as much as a reduce-scatter and an all-gather. Frozen weights never change.
            gathered = bucket.reduced if training.policy.stage == 0 else bucket.full * bool(bucket.reduced)
        network += (bucket.reduced * reductions + gathered) * (bucket.num_ranks - 1) / bucket.num_ranks
        for tier, (fetched, stored, updated) in _moved(bucket).items():
            # Every micro-batch stores the sum so far, and all but the first fetch it.
            moved[tier] += int(fetched * gathers) + stored * (2 * reductions - 1) + updated
    return Traffic(int(network), moved[Tier.HOST], moved[Tier.DISK])


def seconds_of(footprint: Footprint, training: Training, hardware: Hardware) -> Seconds:
    seconds = Seconds()
    for bucket, count in Counter(footprint.buckets).items():
        _add_collectives(seconds, bucket, count, training, hardware)
        _add_local_work(seconds, bucket, count, training, hardware)
    seconds.gathered_again, seconds.stays_gathered = _regathering(footprint, training)
    sizes = [sum(bucket.full for bucket in unit) for unit in footprint.units]
    seconds.edge = max(sizes) / max(sum(sizes), 1)
    return seconds


def _add_collectives(seconds: Seconds, bucket: BucketBytes, count: int, training: Training, hardware: Hardware) -> None:
    zero = training.policy.config
    dims = training.dims
    stride = dims.world_size // dims.size("pp") // bucket.num_holders
    bits = 8 * _itemsize(training)
    shard_group = Ranks(hardware, bucket.num_ranks, stride)
    # With hpZ the weights are sharded within a node, and the nodes divide the state of each shard.
    inner = Ranks(hardware, bucket.full // bucket.weights, stride) if bucket.is_sharded else shard_group
    outer = Ranks(hardware, max(bucket.num_ranks // inner.size, 1), stride * inner.size)
    if bucket.is_sharded:
        share = 1.0
        if training.config.quantization.subchannel.enabled:
            share = 8 / bits
        elif zero.zero_quantized_weights or (zero.zero_quantized_nontrainable_weights and not bucket.reduced):
            share = (WEIGHT_BITS + _SCALE_BITS) / bits
        seconds.gather = seconds.gather.plus(inner.ring(bucket.full * share), count)
    if not bucket.reduced:
        return
    for ranks, share in ((inner, 1), (outer, 1 / inner.size)):
        if zero.zero_quantized_gradients:
            reduction = ranks.all_to_all(bucket.full * share * (GRADIENT_BITS + _SCALE_BITS) / bits)
        else:
            reduction = ranks.ring(bucket.reduced * share)
        seconds.reduce = seconds.reduce.plus(reduction, count * (1 if training.policy.stage else 2))
    copies = Ranks(hardware, bucket.num_holders // bucket.num_ranks, stride * bucket.num_ranks)
    seconds.after += 2 * count * copies.ring(bucket.reduced / bucket.num_ranks).seconds
    if training.policy.stage:
        updated = outer.ring(bucket.weights) if bucket.is_sharded else shard_group.ring(bucket.full)
        if training.policy.overlaps_param_gather and training.policy.stage < 3:
            seconds.ahead = seconds.ahead.plus(updated, count)
        else:
            seconds.after += count * updated.seconds


def _add_local_work(seconds: Seconds, bucket: BucketBytes, count: int, training: Training, hardware: Hardware) -> None:
    memory_speed = hardware.memory_gb_per_s * 1e9
    launch = count * hardware.launch_us * 1e-6
    seconds.host_gather += bucket.is_sharded * _CALLS_TO_GATHER * launch
    if bucket.reduced:
        seconds.host_reduce += _CALLS_TO_REDUCE * launch
        seconds.packing += count * (bucket.full + bucket.reduced + 2 * bucket.gradient) / memory_speed
        touched = count * (2 * bucket.optimizer + bucket.gradient + bucket.updated)
        if bucket.state_target.tier is Tier.DEVICE:
            seconds.update += max(touched / memory_speed, _CALLS_TO_UPDATE * launch)
        else:
            seconds.offloaded_update += touched / (hardware.host_gb_per_s * 1e9) + _CALLS_TO_UPDATE * launch
    for tier, (fetched, stored, updated) in _moved(bucket).items():
        speed = (hardware.pcie_gb_per_s if tier is Tier.HOST else hardware.disk_gb_per_s) * 1e9
        copy = Transfer(count / speed, count / speed * _COPY_OVERLAP)
        seconds.fetch = seconds.fetch.plus(copy, fetched)
        seconds.store = seconds.store.plus(copy, stored)
        seconds.offloaded_update += copy.seconds * updated


def _regathering(footprint: Footprint, training: Training) -> tuple[float, bool]:
    """What is cached or in the root is gathered once for both passes, and once in a step if that is everything."""
    total = sum(bucket.full for bucket in footprint.buckets)
    cached = _cached_bytes(footprint, training)
    kept = min(cached + sum(bucket.full for bucket in footprint.units[0]), total)
    return 1 - kept / max(total, 1), bool(cached) and kept == total


def _moved(bucket: BucketBytes) -> dict[Tier, tuple[int, int, int]]:
    """The bytes of a gather, a reduction and an update that cross the bus, under HOST, and that reach the disk."""
    weights, state = bucket.weight_target.tier, bucket.state_target.tier
    is_apart = (weights is Tier.DEVICE) != (state is Tier.DEVICE)
    on_disk = (bucket.gradient + 2 * bucket.optimizer) * (state is Tier.DISK) + bucket.updated * (weights is Tier.DISK)
    return {
        Tier.HOST: (
            bucket.weights * (weights is not Tier.DEVICE),
            bucket.gradient * (state is not Tier.DEVICE),
            bucket.updated * is_apart,
        ),
        Tier.DISK: (bucket.weights * (weights is Tier.DISK), bucket.gradient * (state is Tier.DISK), on_disk),
    }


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
