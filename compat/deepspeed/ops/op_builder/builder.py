"""`deepspeed.ops.op_builder.builder`."""

from dsbackend.op_builders import OpBuilder

__all__ = ["OpBuilder"]
