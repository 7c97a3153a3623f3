"""`deepspeed.runtime.pipe.engine`."""

from dsbackend.errors import UsageError as PipelineError
from dsbackend.pipeline.engine import PipelineEngine

__all__ = ["PipelineEngine", "PipelineError"]
