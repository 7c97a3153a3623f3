"""`deepspeed.runtime.zero.stage_1_and_2`."""

from deepspeed._optimizer_kinds import OptimizerKind
from dsbackend.plan.estimators import (  # noqa: F401
    estimate_zero2_model_states_mem_needs,
    estimate_zero2_model_states_mem_needs_all_cold,
    estimate_zero2_model_states_mem_needs_all_live,
)


class DeepSpeedZeroOptimizer(metaclass=OptimizerKind):
    """For `isinstance` only, which is true of an engine's optimizer at stages 1 and 2."""

    stages = (1, 2)
