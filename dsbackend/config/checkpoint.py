"""The `checkpoint` section."""

from typing import Annotated, Any, Literal

from pydantic import WithJsonSchema

from dsbackend.config.section import Section, honoured, tuning
from dsbackend.config.values import AnyCase

_PARALLEL = "Every rank always writes its own shard."
_AS_USUALLY_WRITTEN = WithJsonSchema({"enum": ["Ignore", "Warn", "Fail", "ignore", "warn", "fail"]})


class ParallelWrite(Section):
    pipeline_stage: bool = tuning(False, _PARALLEL)


class Checkpoint(Section):
    tag_validation: Annotated[Literal["ignore", "warn", "fail"], AnyCase, _AS_USUALLY_WRITTEN] = honoured(
        "warn", "What to do when ranks save under different tags."
    )
    use_node_local_storage: bool = honoured(
        False, "Let ranks on different disks give different paths. They find out by themselves which share a folder."
    )
    load_universal: bool = honoured(False, "Without a tag, load the one in `latest_universal` ahead of `latest`.")
    parallel_write: ParallelWrite = tuning(ParallelWrite(), _PARALLEL)
    checkpoint_serialization: bool = tuning(True, "Tensors are always written as safetensors.")
    writer: dict[str, Any] | None = tuning(None, "There is one writer; see `dsbackend.async_checkpoint`.")
