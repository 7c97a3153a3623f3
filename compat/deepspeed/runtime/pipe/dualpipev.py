"""`deepspeed.runtime.pipe.dualpipev`."""

from dsbackend.engine.pipeline import PipelineEngine as DualPipeVEngine
from dsbackend.pipe import DualPipeVModule

__all__ = ["DualPipeVEngine", "DualPipeVModule"]
