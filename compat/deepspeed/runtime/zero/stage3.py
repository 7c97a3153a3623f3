"""`deepspeed.runtime.zero.stage3`."""

from deepspeed._optimizer_kinds import OptimizerKind
from dsbackend.zero import GatheredParameters, ZeroParamStatus, unwrap_model_for_generation  # noqa: F401


class DeepSpeedZeroOptimizer_Stage3(metaclass=OptimizerKind):
    shards_weights = True
