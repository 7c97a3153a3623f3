"""`deepspeed.profiling`."""

from deepspeed.profiling import flops_profiler

__all__ = ["flops_profiler"]
