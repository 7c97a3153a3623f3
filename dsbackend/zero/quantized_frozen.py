"""`zero_quantized_nontrainable_weights`: frozen shards take less than half of their memory on the device."""

import torch
from torch import Tensor

from dsbackend.device.targets import OffloadTarget, Tier
from dsbackend.errors import UsageError
from dsbackend.log import logger
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.quantized_weights import QUANTIZABLE_DTYPES, QUANTIZED
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.stage3.runtime import ShardedRuntime
from dsbackend.zero.weight_formats import PLAIN
from dsbackend.zero.weight_writes import WeightWrites


class QuantizedOnDevice(WeightWrites):
    """Keeps a frozen shard quantized on the device, while its exact values wait on the host for saves.

    A forward's writes go into the quantized shard, so that no step waits for the device. They reach the exact values
    when those are next read. Rounded weights round to themselves, so only a write makes the two disagree.
    """

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket)
        self._quantized: Tensor | None = None
        self._may_be_ahead = False

    @property
    def device_bytes(self) -> int:
        return 0 if self._quantized is None else self._quantized.nbytes

    def to_send(self) -> Tensor:
        self.write_back()
        if self._quantized is None:
            self._quantized = super().to_send()
        return self._quantized

    def prefetch(self) -> None:
        if self._quantized is None:
            super().prefetch()

    def flush(self) -> None:
        self.write_back()
        if self._may_be_ahead and self._quantized is not None:
            exact = self._bucket.weights.to_device()
            now, before = torch.empty_like(exact), torch.empty_like(exact)
            QUANTIZED.post_all_gather(self._quantized, now)
            QUANTIZED.post_all_gather(QUANTIZED.pre_all_gather(exact), before)
            self._merge(now, before)
        self._may_be_ahead = False

    def forget(self) -> None:
        self.flush()
        self._quantized = None
        if self.are_expected:
            self._before = self._remember()

    def _remember(self) -> Tensor | None:
        return super()._remember() if self._quantized is None else None

    def _pass_on(self, own: Tensor) -> None:
        if self._before is None:
            self._quantized = QUANTIZED.pre_all_gather(own)
            self._may_be_ahead = True
        else:
            super()._pass_on(own)
            self._quantized = None


def keep_quantized(bucket: Bucket) -> None:
    """Leave only the quantized shard of a frozen bucket on the device. On a CPU rank that would save nothing."""
    if (
        bucket.format is QUANTIZED
        and bucket.is_sharded
        and bucket.weights.on_device
        and not bucket.memory.host_is_device
    ):
        bucket.move_weights(OffloadTarget(Tier.HOST, pinned=False))
        bucket.writes = QuantizedOnDevice(bucket)
        bucket.writes.to_send()


def quantize_frozen(runtime: Runtime) -> None:
    """Quantize the parameters that were frozen after `initialize`. Every rank calls it, between passes."""
    warn = logger.warning if runtime.mesh.world.rank == 0 else logger.debug
    if not (isinstance(runtime, ShardedRuntime) and runtime.config.zero_quantized_nontrainable_weights):
        warn("Nothing is quantized: that needs zero_quantized_nontrainable_weights, and ZeRO stage 3.")
        return
    if runtime.in_pass:
        raise UsageError("quantize_nontrainable_params cannot be called from within a forward or a backward.")
    runtime.weights_will_change()
    with_state = {gradient.bucket for gradient in runtime.gradients}
    mixed = []
    for bucket in runtime.buckets:
        if not bucket.is_sharded or bucket.format not in (PLAIN, QUANTIZED) or bucket.dtype not in QUANTIZABLE_DTYPES:
            continue
        is_frozen = [not param.requires_grad for param in bucket.params]
        if all(is_frozen):
            bucket.format = QUANTIZED
            if bucket not in with_state:  # The others may be unfrozen again, and the update needs them where they are.
                keep_quantized(bucket)
        elif any(is_frozen) and bucket.format is PLAIN:
            mixed.append(bucket.label)
    if mixed:
        warn(
            f"The frozen weights of {', '.join(mixed[:4])}{' and others' * (len(mixed) > 4)} are not quantized, "
            "because they are gathered together with trained ones. Freeze them before `initialize`."
        )
