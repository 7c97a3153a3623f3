"""`zero_quantized_gradients`: gradients travel in 5 bits each, and are summed in fp32 where they arrive."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dsbackend.config.zero import ZeroOptimization
from dsbackend.distributed.group import Group
from dsbackend.zero.bucket import Bucket
from dsbackend.zero.quantized_weights import QUANTIZABLE_DTYPES
from dsbackend.zero.reducers import GradientReducer, PendingReduction
from dsbackend_kernels import dequantize, quantize
from dsbackend_kernels.quantization import BLOCK, packed_size

# The rounding error is then about 6% of a block's typical value, far below the noise between two batches.
GRADIENT_BITS = 5


class QuantizedGradients(GradientReducer):
    """An all-to-all takes the place of the reduce-scatter, whose ring would round each term again at every hop.

    An inf or NaN travels in its block's scale, so the step still sees it.
    """

    def accepts(self, bucket: Bucket, config: ZeroOptimization) -> bool:
        return config.zero_quantized_gradients and bucket.dtype in QUANTIZABLE_DTYPES

    def start(self, bucket: Bucket, unsharded: Tensor, sharded: Tensor, group: Group, scale: float) -> PendingReduction:
        if group.size == 1:
            return super().start(bucket, unsharded, sharded, group, scale)
        label = f"the gradients of {bucket.label}"
        # Only a buffer that the ranks do not shard can lack whole blocks for each of them.
        padding = -unsharded.numel() % (BLOCK * group.size)
        terms = functional.pad(unsharded, (0, padding)) if padding else unsharded
        own = terms.view(group.size, -1)[group.rank]
        sent = quantize(terms, GRADIENT_BITS)
        received = torch.empty_like(sent)
        work = group.all_to_all(received, sent, label, tag=bucket.tag + 1)

        def add_up(out: Tensor) -> None:
            dequantize(out, received, GRADIENT_BITS, scale=scale, exact=(group.rank, own))

        def all_reduce() -> None:
            # Every rank takes the rounded sum of its own part too, so that all go on with the same weights.
            add_up(own)
            group.all_gather(received, quantize(own, GRADIENT_BITS), label, bucket.tag + 1).wait()
            dequantize(unsharded, received[: packed_size(unsharded.numel(), GRADIENT_BITS)], GRADIENT_BITS)

        finish = all_reduce if sharded is unsharded else partial(add_up, sharded)
        return PendingReduction(work, unsharded, sharded, finish)
