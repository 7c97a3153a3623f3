"""`deepspeed.runtime.zero.stage_1_and_2`."""

from deepspeed._optimizer_kinds import OptimizerKind


class DeepSpeedZeroOptimizer(metaclass=OptimizerKind):
    shards_weights = False
