"""Where state lives: `offload_optimizer` and `offload_param` (inside `zero_optimization`), and `aio`."""

from typing import Annotated, Literal

from dsbackend.config.section import Section, honoured, tuning
from dsbackend.config.values import AnyCase, Count, Fraction, PathText

_BUFFERS = "Staging buffers are sized from the model."
_DISK = "Tunes DeepSpeed's own disk library, which is not used."


class _Offload(Section):
    strict = True

    device: Annotated[Literal["none", "cpu", "nvme"], AnyCase] = honoured("none", "Where the offloaded state lives.")
    nvme_path: PathText | None = honoured(None, 'The folder for device "nvme".')
    pin_memory: bool = honoured(True, "Use page-locked host memory for transfers.")

    @property
    def is_on(self) -> bool:
        return self.device != "none"


class OffloadOptimizer(_Offload):
    ratio: Fraction = honoured(1.0, "The share of optimizer state that is offloaded.")
    buffer_count: Count = tuning(4, _BUFFERS)
    pipeline_read: bool = tuning(False, _DISK)
    pipeline_write: bool = tuning(False, _DISK)
    fast_init: bool = tuning(False, _DISK)
    super_offload: bool = tuning(False, "There is one offload mechanism.")
    cpuadam_cores_perc: Fraction = tuning(0.8, "Belongs to `super_offload`.")

    @property
    def pipeline(self) -> bool:
        return self.pipeline_read or self.pipeline_write


class OffloadParam(_Offload):
    buffer_count: Count = tuning(5, _BUFFERS)
    buffer_size: Count = tuning(100_000_000, _BUFFERS)
    max_in_cpu: Count = tuning(1_000_000_000, _BUFFERS)


class Aio(Section):
    block_size: Count = tuning(1_048_576, _DISK)
    queue_depth: Count = tuning(8, _DISK)
    intra_op_parallelism: Count = tuning(1, _DISK, aliases=("thread_count",))
    single_submit: bool = tuning(False, _DISK)
    overlap_events: bool = tuning(True, _DISK)
    use_gds: bool = tuning(False, _DISK)
