"""Stage 3 gathers a weight as FP8 if every product that reads it would round it to that anyway."""

from torch import Tensor

from dsbackend.config.zero import ZeroOptimization
from dsbackend.zero.quantized_weights import QUANTIZABLE_DTYPES
from dsbackend.zero.weight_formats import WeightFormat, is_plain
from dsbackend_kernels.float8 import BLOCK, pack_float8, unpack_float8

_MARK = "_ds_is_read_as_fp8"


def set_read_as_fp8(param: Tensor, is_read_as_fp8: bool) -> None:
    vars(param)[_MARK] = is_read_as_fp8


class Fp8Weights(WeightFormat):
    """Each rank scales its own blocks, so no all-reduce is needed. See Note [FP8 scales are powers of two]."""

    alignment = BLOCK
    is_lossy = True

    def accepts(self, param: Tensor, config: ZeroOptimization) -> bool:
        is_marked = vars(param).get(_MARK, False)
        return is_marked and config.stage == 3 and is_plain(param) and param.dtype in QUANTIZABLE_DTYPES

    def pre_all_gather(self, shard: Tensor) -> Tensor:
        return pack_float8(shard)

    def post_all_gather(self, gathered: Tensor, unsharded: Tensor) -> None:
        unpack_float8(unsharded, gathered)
