"""`deepspeed.runtime.utils`."""

from dsbackend.accelerator import get_accelerator
from dsbackend.helpers.norms import (
    clip_grad_norm_,
    clip_tensors_by_global_norm,
    get_global_norm,
    get_global_norm_of_tensors,
    get_weight_norm,
    is_model_parallel_parameter,
)
from dsbackend.helpers.partitioned_tensor import PartitionedTensor
from dsbackend.helpers.runtime import (
    call_to_str,
    copy_to_device,
    empty_cache,
    ensure_directory_exists,
    get_inactive_params,
    get_ma_status,
    get_only_unique_item,
    has_inf_or_nan,
    memory_status,
    move_to_device,
    noop_context,
    noop_decorator,
    prefix_sum_inc,
    set_random_seed,
)
from dsbackend.observe.memory import see_memory_usage
from dsbackend.parallel.pipeline.partition import partition_balanced, partition_uniform

__all__ = [
    "PartitionedTensor",
    "call_to_str",
    "clip_grad_norm_",
    "clip_tensors_by_global_norm",
    "copy_to_device",
    "empty_cache",
    "ensure_directory_exists",
    "get_accelerator",
    "get_global_norm",
    "get_global_norm_of_tensors",
    "get_inactive_params",
    "get_ma_status",
    "get_only_unique_item",
    "get_weight_norm",
    "has_inf_or_nan",
    "is_model_parallel_parameter",
    "memory_status",
    "move_to_device",
    "noop_context",
    "noop_decorator",
    "partition_balanced",
    "partition_uniform",
    "prefix_sum_inc",
    "see_memory_usage",
    "set_random_seed",
]
