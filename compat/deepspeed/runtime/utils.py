"""`deepspeed.runtime.utils`."""

from dsbackend.accelerator import get_accelerator
from dsbackend.helpers.norms import clip_grad_norm_, get_global_norm, get_weight_norm, is_model_parallel_parameter
from dsbackend.helpers.runtime import (
    copy_to_device,
    empty_cache,
    ensure_directory_exists,
    get_inactive_params,
    move_to_device,
    prefix_sum_inc,
    set_random_seed,
)
from dsbackend.observe.memory import see_memory_usage
from dsbackend.parallel.pipeline.partition import partition_balanced, partition_uniform

__all__ = [
    "clip_grad_norm_",
    "copy_to_device",
    "empty_cache",
    "ensure_directory_exists",
    "get_accelerator",
    "get_global_norm",
    "get_inactive_params",
    "get_weight_norm",
    "is_model_parallel_parameter",
    "move_to_device",
    "partition_balanced",
    "partition_uniform",
    "prefix_sum_inc",
    "see_memory_usage",
    "set_random_seed",
]
