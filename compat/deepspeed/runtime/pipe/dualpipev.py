"""`deepspeed.runtime.pipe.dualpipev`."""

from dsbackend.pipe import DualPipeVModule
from dsbackend.pipeline.engine import PipelineEngine as DualPipeVEngine

__all__ = ["DualPipeVEngine", "DualPipeVModule"]
