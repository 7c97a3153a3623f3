"""`deepspeed.runtime.base_optimizer`."""

from dsbackend.optim.sharded import ShardedOptimizer as DeepSpeedOptimizer
from dsbackend.optim.sharded import ShardedOptimizer as ZeROOptimizer

__all__ = ["DeepSpeedOptimizer", "ZeROOptimizer"]
