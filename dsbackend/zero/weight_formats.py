"""How a bucket stores its weights, and in which form stage 3 gathers them."""

import torch
from torch import Tensor

from dsbackend.config.zero import ZeroOptimization
from dsbackend.sharding.layout import ALIGNMENT

# A checkpoint could not hold complex128, which safetensors lacks.
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)


class WeightFormat:
    """Plain floating-point weights, which are gathered straight into the buffer that the parameters are views of.

    Another format is a subclass in a file of its own, listed in `registry.WEIGHT_FORMATS`.
    """

    alignment = ALIGNMENT  # Each tensor and each shard starts at a multiple of this many elements.
    is_lossy = False  # Whether the gathered weights may differ from the shards. See Note [Writes to weights].

    def accepts(self, param: Tensor, config: ZeroOptimization) -> bool:
        return is_plain(param)

    def storage_dtype(self, param: Tensor, model_dtype: torch.dtype) -> torch.dtype:
        return param.dtype if param.is_complex() else model_dtype

    def pre_all_gather(self, shard: Tensor) -> Tensor:
        """The flat tensor to send for this rank's shard. Its length and dtype must be the same on every rank.

        One that has the shard's own length and dtype is gathered straight into the weights.
        """
        return shard

    def post_all_gather(self, gathered: Tensor, unsharded: Tensor) -> None:
        """Fill `unsharded` from what the ranks sent, in their order. It is not called after a straight gather."""
        unsharded.copy_(gathered)


PLAIN = WeightFormat()


def is_plain(param: Tensor) -> bool:
    """Whether it is neither an integer tensor, nor quantized, nor a wrapper subclass."""
    return param.dtype in _FLOAT_DTYPES and not hasattr(param, "quant_state") and not is_wrapper_subclass(param)


def is_wrapper_subclass(param: Tensor) -> bool:
    """Such a tensor, like a DTensor or torchao's weights, keeps its values in others, where `.data` does not reach."""
    return type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__
