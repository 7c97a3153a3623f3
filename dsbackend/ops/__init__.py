"""DeepSpeed's `ops` names, for programs that `import dsbackend as deepspeed`."""

from dsbackend.ops import adagrad, adam, lamb, lion, transformer
from dsbackend.ops.transformer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer

__all__ = ["DeepSpeedTransformerConfig", "DeepSpeedTransformerLayer", "adagrad", "adam", "lamb", "lion", "transformer"]
