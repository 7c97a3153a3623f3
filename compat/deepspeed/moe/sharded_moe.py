"""`deepspeed.moe.sharded_moe`: the classes by which user code finds an MoE layer's parts."""

from dsbackend.parallel.moe.gate import TopKGate
from dsbackend.parallel.moe.layer import MOELayer

__all__ = ["MOELayer", "TopKGate"]
