"""`deepspeed.runtime.pipe.engine`."""

from dsbackend.engine.pipeline import PipelineEngine
from dsbackend.errors import UsageError as PipelineError

__all__ = ["PipelineEngine", "PipelineError"]
