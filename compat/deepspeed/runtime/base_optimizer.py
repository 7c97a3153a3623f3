"""`deepspeed.runtime.base_optimizer`."""

from dsbackend.optim.sharded import ShardedOptimizer as DeepSpeedOptimizer

__all__ = ["DeepSpeedOptimizer"]
