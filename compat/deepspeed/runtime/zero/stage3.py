"""`deepspeed.runtime.zero.stage3`."""

from deepspeed._optimizer_kinds import OptimizerKind
from dsbackend.plan.estimators import (  # noqa: F401
    estimate_zero3_model_states_mem_needs,
    estimate_zero3_model_states_mem_needs_all_cold,
    estimate_zero3_model_states_mem_needs_all_live,
)
from dsbackend.zero import GatheredParameters, ZeroParamStatus, unwrap_model_for_generation  # noqa: F401


class DeepSpeedZeroOptimizer_Stage3(metaclass=OptimizerKind):
    """For `isinstance` only, which is true of an engine's optimizer at stage 3."""

    stages = (3,)
