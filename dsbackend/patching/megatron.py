"""What we know of Megatron: the attributes with which it describes a tensor-parallel shard."""

from torch import Tensor

from dsbackend.sharding.spec import Shard

SHARD_ATTRIBUTES = ("model_parallel", "tensor_model_parallel", "partition_dim", "partition_stride")


def placement_of(param: Tensor, local_shape: tuple[int, ...], degree: int) -> Shard | None:
    """How the parameter was cut, if its attributes say so. A stride of n means n fused sections of equal size."""
    dim = getattr(param, "partition_dim", -1)
    if dim < 0:
        return None
    stride = getattr(param, "partition_stride", 1)
    return Shard(dim, sections=(local_shape[dim] * degree // stride,) * stride)
