"""Asking an `mpu` for its groups, under whichever of Megatron's names its version has. None stands for one rank."""

from typing import Any

from torch.distributed import ProcessGroup

from dsbackend.errors import UsageError

_TENSOR = ("tensor_model", "slice", "model")
_PIPELINE = ("pipeline_model", "pipe")


def bwc_tensor_model_parallel_rank(mpu: Any = None) -> int:
    """Return this rank's number in its tensor-parallel group."""
    return 0 if mpu is None else _ask(mpu, _TENSOR, "rank")


def bwc_tensor_model_parallel_world_size(mpu: Any = None) -> int:
    """Return the size of that group."""
    return 1 if mpu is None else _ask(mpu, _TENSOR, "world_size")


def bwc_tensor_model_parallel_group(mpu: Any = None) -> ProcessGroup | None:
    """Return that group."""
    return None if mpu is None else _ask(mpu, _TENSOR, "group")


def bwc_pipeline_parallel_world_size(mpu: Any = None) -> int:
    """Return the number of pipeline stages, which is 1 if the `mpu` knows of no pipeline."""
    try:
        return _ask(mpu, _PIPELINE, "world_size")
    except UsageError:
        return 1


def bwc_pipeline_parallel_group(mpu: Any = None) -> ProcessGroup | None:
    """Return the group of this rank's pipeline."""
    return None if mpu is None else _ask(mpu, _PIPELINE, "group")


def _ask(mpu: Any, kinds: tuple[str, ...], what: str) -> Any:
    names = [f"get_{kind}_parallel_{what}" for kind in kinds]
    for name in names:
        if hasattr(mpu, name):
            return getattr(mpu, name)()
    raise UsageError(f"The mpu needs one of these functions: {', '.join(names)}.")
