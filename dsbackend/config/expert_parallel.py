"""The `expert_parallel` section, which DeepSpeed calls AutoEP."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from dsbackend.config.section import Section, honoured, refused, tuning
from dsbackend.config.values import Positive

_ROUTING = "Changing the routing. The model keeps its own router, so change the model's config."
_DESCRIPTION = "Describing a model by patterns. Experts are found by transformers' experts interface."
_DEFERRED = "Deferring the experts' weight gradients. They overlap with the all-to-alls as they are."
_DEEPEP = "DeepEP. Tokens travel by the process group's all-to-all."
_ONE_WAY = "Chooses among DeepSpeed's kernels, which all give one result."

# The start of the `model_type` of each preset's families.
PRESETS = {
    "mixtral": ("mixtral",),
    "qwen3_moe": ("qwen3_moe", "qwen2_moe"),
    "qwen3_5_moe": ("qwen3_5_moe",),
    "deepseek_v2": ("deepseek_v2",),
    "deepseek_v3": ("deepseek_v3",),
    "minimax_m3": ("minimax_m3",),
}
Preset = Literal["mixtral", "qwen3_moe", "qwen3_5_moe", "deepseek_v2", "deepseek_v3", "minimax_m3"]


def _unless(default: object) -> BeforeValidator:
    """Read a refused key as switched on by every value but DeepSpeed's default, even by 0 or false."""
    return BeforeValidator(lambda value: None if value in (None, default) else value or True)


_Null = Annotated[Any, _unless(None)]
_Auto = Annotated[Any, _unless("auto")]
_Zero = Annotated[Any, _unless(0)]
_One = Annotated[Any, _unless(1)]


class ExpertParallel(Section):
    strict = True

    enabled: bool = honoured(False, "Spread the experts of a transformers model over the ranks.")
    autoep_size: Positive = honoured(1, "The number of ranks that share each layer's experts.")
    use_grouped_mm: bool = honoured(True, "Run the experts as grouped matrix products where the device has them.")
    preset_model: Preset | None = honoured(None, "Check that the model is of this family. No family needs it.")

    disable_triton_grouped_mm: bool = tuning(False, "The grouped products are always torch's.")
    async_split_plan: bool = tuning(False, "A layer waits for its token counts once, after queueing its other work.")
    combine_impl: str = tuning("auto", _ONE_WAY, auto_is_value=True)
    row_weighting_impl: str = tuning("auto", _ONE_WAY, auto_is_value=True)
    gate_up_impl: str = tuning("separate", "The gate and up projections are always one product.")

    top_k: _Auto = refused(None, _ROUTING, auto_is_value=True)
    score_func: _Auto = refused(None, _ROUTING, auto_is_value=True)
    score_apply: _Auto = refused(None, _ROUTING, auto_is_value=True)
    routed_scaling_factor: _Auto = refused(None, _ROUTING, auto_is_value=True)
    route_norm: _Null = refused(None, _ROUTING)
    route_scale: _One = refused(None, _ROUTING)
    num_expert_groups: _Null = refused(None, _ROUTING)
    num_limited_groups: _Null = refused(None, _ROUTING)
    load_balance_coeff: _Null = refused(None, "Balancing by a bias. The model's own auxiliary loss applies.")

    moe_layer_pattern: _Null = refused(None, _DESCRIPTION)
    router_pattern: _Null = refused(None, _DESCRIPTION)
    expert_pattern: _Null = refused(None, _DESCRIPTION)
    expert_w1: _Null = refused(None, _DESCRIPTION)
    expert_w2: _Null = refused(None, _DESCRIPTION)
    expert_w3: _Null = refused(None, _DESCRIPTION)
    expert_activation: _Null = refused(None, _DESCRIPTION)
    num_experts_attr: _Null = refused(None, _DESCRIPTION)
    top_k_attr: _Null = refused(None, _DESCRIPTION)
    has_shared_experts: _Null = refused(None, _DESCRIPTION)
    shared_experts_pattern: _Null = refused(None, _DESCRIPTION)
    shared_experts_gate_pattern: _Null = refused(None, _DESCRIPTION)

    expert_tensor_parallel_size: _One = refused(None, "Cutting each expert. Tensor-parallel ranks hold whole experts.")
    validate_folding_routing: _Zero = refused(None, "Comparing the routes of the tensor-parallel ranks.")
    skip_recompute_combine: _Zero = refused(None, "Leaving the second all-to-all out of a recomputation.")
    overlap_weight_grad: _Zero = refused(None, _DEFERRED)
    deferred_dw_flush_period: _One = refused(None, _DEFERRED)
    deferred_dw_rows_per_expert: _Zero = refused(None, _DEFERRED)
    comm_backend: Annotated[Any, _unless("comm")] = refused(None, _DEEPEP)
    comm_num_sm: Annotated[Any, _unless(12)] = refused(None, _DEEPEP)
    comm_qp_margin: Annotated[Any, _unless(4)] = refused(None, _DEEPEP)
    comm_max_tokens_per_rank: _Zero = refused(None, _DEEPEP)
