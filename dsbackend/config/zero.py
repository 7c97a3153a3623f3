"""The `zero_optimization` section."""

import sys
from typing import Any, ClassVar

from pydantic import field_validator

from dsbackend.config.absent import FeatureByPresence
from dsbackend.config.offload import OffloadOptimizer, OffloadParam
from dsbackend.config.section import Section, honoured, refused, tuning
from dsbackend.config.values import Count, Integer, Names, Positive

_FLAT = "Gradients always lie in flat buffers, one per unit."
_TRANSPORT = "The transport picks the collective."
_UNITS = "Parameters are gathered and released a unit at a time."


def _stage3(*names: str) -> dict[str, Any]:
    """The notes of a `stage3_` key, which DeepSpeed also takes under other names."""
    return {"aliases": names, "stage3_only": True}


class LeafModule(Section):
    strict = True

    classes: Names = honoured([], "Class names, plain or qualified, of modules that are gathered whole.")
    names: Names = honoured([], "Full names of such modules in the model.")
    name_suffixes: Names = honoured([], "Endings of the names of such modules.")


class ZeroOptimization(Section):
    strict = True
    old_switches: ClassVar = {
        "cpu_offload": (("offload_optimizer", "device"), "cpu"),
        "cpu_offload_param": (("offload_param", "device"), "cpu"),
    }

    stage: Integer = honoured(0, "What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also parameters.")
    reduce_bucket_size: Positive = honoured(
        500_000_000, "The most gradient elements to reduce at once, or else one unit's."
    )
    offload_optimizer: OffloadOptimizer = honoured(OffloadOptimizer(), "Keep optimizer state off the device.")
    offload_param: OffloadParam = honoured(OffloadParam(), "Keep parameter shards off the device.", stage3_only=True)
    leaf_module: LeafModule = honoured(LeafModule(), "Modules that are gathered whole.", stage3_only=True)
    zero_hpz_partition_size: Count = honoured(
        1, "Gather parameters within groups of this many ranks; 1 turns it off.", stage3_only=True
    )
    mics_shard_size: Integer = honoured(
        0, "Shard within groups of this many ranks, and replicate across the groups; 0 or less turns it off."
    )
    zero_quantized_weights: bool = honoured(
        False, "Gather weights in 7 bits each. The shards stay exact.", stage3_only=True
    )
    zero_quantized_nontrainable_weights: bool = honoured(
        False, "Keep and gather frozen weights in 7 bits each. Their exact values wait on the host.", stage3_only=True
    )
    zero_quantized_gradients: bool = honoured(False, "Send gradients in 5 bits each, and sum them in fp32.")
    stage3_prefetch_bucket_size: Count = honoured(
        50_000_000,
        "The most parameter elements to gather ahead of use; on CPUs at most 8e6.",
        **_stage3("prefetch_bucket_size"),
    )
    stage3_max_live_parameters: Count = honoured(
        1_000_000_000, "The most parameter elements to keep gathered for reuse.", **_stage3("max_live_parameters")
    )
    stage3_max_reuse_distance: Count = honoured(
        1_000_000_000,
        "Keep a unit gathered if it is needed again within this many elements.",
        **_stage3("max_reuse_distance"),
    )
    stage3_gather_16bit_weights_on_model_save: bool = honoured(
        False,
        "Tells Accelerate and the Trainer to gather the full model when they save. `save_16bit_model` always does.",
        **_stage3("gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"),
    )

    stage3_param_persistence_threshold: Count = honoured(
        100_000,
        "A parameter of at most this many elements is never partitioned, so programs can use it between steps.",
        **_stage3("param_persistence_threshold"),
    )
    stage3_model_persistence_threshold: Count = honoured(
        sys.maxsize,
        "The most elements that such parameters may have together.",
        **_stage3("model_persistence_threshold"),
    )
    stage3_module_granularity_threshold: Integer = tuning(0, _UNITS, **_stage3("module_granularity_threshold"))
    stage3_use_all_reduce_for_fetch_params: bool = tuning(
        False, _TRANSPORT, **_stage3("use_all_reduce_for_fetch_params")
    )
    stage3_allgather_sequential: bool = tuning(False, _TRANSPORT, **_stage3("allgather_sequential"))
    overlap_comm: bool | None = tuning(None, "Communication always overlaps computation.")
    contiguous_gradients: bool = tuning(True, _FLAT)
    round_robin_gradients: bool = tuning(False, _FLAT)
    retain_gpu_grad_partition_until_step: bool = tuning(False, _FLAT)
    parameter_alignment: bool = tuning(False, "The layout decides padding.")
    reduce_scatter: bool = tuning(True, _TRANSPORT)
    allgather_partitions: bool = tuning(True, _TRANSPORT)
    use_multi_rank_bucket_allreduce: bool = tuning(True, _TRANSPORT)
    allgather_bucket_size: Count = tuning(500_000_000, "A unit is gathered in one collective.")
    sub_group_size: Count = tuning(1_000_000_000, "The optimizer steps one unit's shard at a time.")
    compute_grad_norm: bool = tuning(True, "The norm comes with the overflow check, so it is always computed.")
    ignore_unused_parameters: bool = tuning(True, "Unused parameters always get zero gradients.")
    memory_efficient_linear: bool = tuning(True, "Linear layers need no replacement to free their weights.")
    override_module_apply: bool = honoured(True, "Under `zero.Init`, `Module.apply` sees whole parameters.")
    elastic_checkpoint: bool = tuning(False, "Every checkpoint loads on any number of ranks.")
    pipeline_loading_checkpoint: bool = tuning(False, "Each rank reads only the pieces that it needs.")
    load_from_fp32_weights: bool = tuning(True, "Has no effect in DeepSpeed either.")
    cpu_offload_use_pin_memory: bool | None = tuning(None, "Has no effect in DeepSpeed either; see `pin_memory`.")
    save_muon_momentum_buffer_in_memory: bool = tuning(False, "Muon's momentum lives with the other optimizer state.")
    enable_sanity_checks: bool = tuning(False, "Switches on checks of DeepSpeed's internals.")
    log_trace_cache_warnings: bool = tuning(False, "There is no trace cache to warn about.")
    reflow: dict[str, Any] | None = tuning(None, "There is one offload mechanism.")
    zeropp_loco_param: dict[str, Any] | None = tuning(None, "Quantized gradients have no error feedback.")
    mics_hierarchical_params_gather: bool = tuning(False, _TRANSPORT)
    legacy_stage1: bool = tuning(False, "There is one stage 1.")

    zenflow: FeatureByPresence = refused(FeatureByPresence(), "ZenFlow, which delays most of each update.")

    @field_validator("stage")
    @classmethod
    def _known_stage(cls, stage: int) -> int:
        if stage not in range(4):
            raise ValueError("It should be 0, 1, 2 or 3")
        return stage
