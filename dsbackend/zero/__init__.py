"""`deepspeed.zero`: one mechanism for all stages. docs/architecture.md explains how its parts fit."""

from dsbackend.zero.attributes import ZeroParamStatus
from dsbackend.zero.gathered import (
    GatheredParameters,
    register_external_parameter,
    unregister_external_parameter,
    unwrap_model_for_generation,
)
from dsbackend.zero.init import Init, MiCS_Init
from dsbackend.zero.tiled import TiledLinear

__all__ = [
    "GatheredParameters",
    "Init",
    "MiCS_Init",
    "TiledLinear",
    "ZeroParamStatus",
    "register_external_parameter",
    "unregister_external_parameter",
    "unwrap_model_for_generation",
]
