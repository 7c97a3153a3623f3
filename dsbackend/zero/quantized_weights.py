"""`zero_quantized_weights` and `zero_quantized_nontrainable_weights`: stage 3 gathers weights in 7 bits each."""

import torch
from torch import Tensor

from dsbackend.config.zero import ZeroOptimization
from dsbackend.zero.weight_formats import WeightFormat, is_plain
from dsbackend_kernels import dequantize, quantize
from dsbackend_kernels.quantization import BLOCK

# With 8 bits and the scales, a step that mostly gathers, as LoRA's does, would send more than half of bf16's bytes.
WEIGHT_BITS = 7
QUANTIZABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class QuantizedWeights(WeightFormat):
    """The shards stay exact. Every rank computes with the same rounded weights, those of its own shard included."""

    alignment = BLOCK
    is_lossy = True

    def accepts(self, param: Tensor, config: ZeroOptimization) -> bool:
        is_frozen = not param.requires_grad
        is_asked_for = config.zero_quantized_weights or (config.zero_quantized_nontrainable_weights and is_frozen)
        return is_asked_for and config.stage == 3 and is_plain(param) and param.dtype in QUANTIZABLE_DTYPES

    def pre_all_gather(self, shard: Tensor) -> Tensor:
        return quantize(shard, WEIGHT_BITS)

    def post_all_gather(self, gathered: Tensor, unsharded: Tensor) -> None:
        dequantize(unsharded, gathered, WEIGHT_BITS)


QUANTIZED = QuantizedWeights()
