"""The transformer layer, where DeepSpeed programs look for it."""

from dsbackend.fused.transformer_layer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer

__all__ = ["DeepSpeedTransformerConfig", "DeepSpeedTransformerLayer"]
