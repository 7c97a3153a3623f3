"""`deepspeed.ops`."""

from typing import Any

from deepspeed._submodules import submodule


def __getattr__(name: str) -> Any:
    if name in ("DeepSpeedTransformerConfig", "DeepSpeedTransformerLayer"):
        return getattr(submodule(__name__, "transformer"), name)
    if name == "__compatible_ops__":
        builders = submodule(__name__, "op_builder").ALL_OPS
        return globals().setdefault(name, {op: builder.is_compatible() for op, builder in builders.items()})
    return submodule(__name__, name)
