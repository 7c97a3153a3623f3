"""`deepspeed.runtime.fp16.fused_optimizer`."""

import torch

from deepspeed._optimizer_kinds import OptimizerKind


class FP16_Optimizer(metaclass=OptimizerKind):
    """For `isinstance` only, which is true of an engine's optimizer in fp16 at stage 0."""

    stages = (0,)
    dtype = torch.float16
