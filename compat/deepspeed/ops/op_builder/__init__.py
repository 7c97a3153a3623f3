"""`deepspeed.ops.op_builder`."""

from dsbackend.op_builders import BUILDERS, OpBuilder  # noqa: F401

globals().update(BUILDERS)
ALL_OPS = {builder.NAME: builder() for builder in BUILDERS.values()}
