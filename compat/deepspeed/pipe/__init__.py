"""`deepspeed.pipe`."""

from dsbackend.pipe import DualPipeVModule, LayerSpec, PipelineModule, TiedLayerSpec

__all__ = ["DualPipeVModule", "LayerSpec", "PipelineModule", "TiedLayerSpec"]
