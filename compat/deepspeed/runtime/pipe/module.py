"""`deepspeed.runtime.pipe.module`."""

from dsbackend.errors import UsageError as PipelineError
from dsbackend.pipe import LayerSpec, PipelineModule, TiedLayerSpec

__all__ = ["LayerSpec", "PipelineError", "PipelineModule", "TiedLayerSpec"]
