"""`deepspeed.runtime.bf16_optimizer`."""

import torch

from deepspeed._optimizer_kinds import OptimizerKind


class BF16_Optimizer(metaclass=OptimizerKind):
    """For `isinstance` only, which is true of an engine's optimizer in bf16 at stage 0."""

    stages = (0,)
    dtype = torch.bfloat16
