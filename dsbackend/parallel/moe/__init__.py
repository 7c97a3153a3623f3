"""Mixture of experts: `deepspeed.moe`."""

from dsbackend.parallel.moe import layer, utils
from dsbackend.parallel.moe.layer import MoE

__all__ = ["MoE", "layer", "utils"]
