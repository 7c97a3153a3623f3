"""`deepspeed.ops.transformer.transformer`."""

from dsbackend.fused.transformer_layer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer

__all__ = ["DeepSpeedTransformerConfig", "DeepSpeedTransformerLayer"]
