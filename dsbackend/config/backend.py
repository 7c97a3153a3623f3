"""The `dsbackend` section: our own options. DeepSpeed ignores it, so one file serves both."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from dsbackend.config.section import Section, honoured
from dsbackend.config.values import Amount, AnyCase, Bytes, Count, Fraction, PathText, Positive, as_bool

PipelineSchedule = Literal["gpipe", "1f1b", "eager_1f1b", "interleaved", "zero_bubble"]


class Backend(Section):
    strict = True

    async_checkpoint: bool = honoured(False, "Let training go on while a checkpoint is written.")
    keep_checkpoints: Positive | None = honoured(
        None, "How many checkpoints a save leaves in its directory. Older ones are deleted once the new one is whole."
    )
    pipeline_schedule: Annotated[PipelineSchedule, AnyCase] = honoured(
        "1f1b", "The order in which a pipeline runs its micro-batches."
    )
    preemption_dir: PathText | None = honoured(
        None,
        'After SIGTERM or SIGUSR1 the job saves there and exits, and it resumes from there. "auto" for the Trainer.',
        auto_is_value=True,
    )
    expert_load_interval: Positive = honoured(10, "The monitors get the load on each expert once in this many steps.")
    performance_interval: Count | None = honoured(
        None, "Updates between reports of speed; 0 for none. By default `steps_per_print`, 10 with a monitor, or 100."
    )
    peak_tflops: Amount | None = honoured(None, "One device's peak TFLOP/s, for MFU. Common GPUs' are known.")
    max_skipped_steps: Count = honoured(
        20, "The job ends after this many skipped steps in a row that no lower loss scale can cure; 0 for never."
    )
    fused_kernels: bool | list[str] = honoured(
        False, "Swap the model's layers for fused kernels: true for all, or a list of their names."
    )
    pretrained_path: PathText | None = honoured(
        None, "The folder with the safetensors of a model on the meta device. The default is that of its config."
    )
    compile: bool = honoured(False, "Run each repeated block through `torch.compile`.")
    recompute: Annotated[Literal["none", "selective", "full"], AnyCase] = honoured(
        "none", 'Run blocks again in backward. "selective" keeps the outputs of attention and of half of the products.'
    )
    recompute_share: Fraction = honoured(1.0, "The share of the blocks that are recomputed, from the first one on.")
    recompute_offload: bool = honoured(False, "Keep the inputs of recomputed blocks in host memory.")
    overlap_param_gather: bool = honoured(
        False, "At stages 1 and 2, wait for the new weights bucket by bucket in the next forward, and not in `step`."
    )
    overlap_host_update: bool = honoured(
        False,
        'With `offload_optimizer` on "cpu", run the host\'s update beside the next forward. At stages 1 and 2 the '
        "all-gathers overlap too.",
    )
    offload: Annotated[Literal["auto"], AnyCase] | None = honoured(
        None, '"auto" offloads only what does not fit on the device.', auto_is_value=True
    )
    offload_budget: Bytes | None = honoured(
        None, 'Switches automatic offload on, with the device memory that it may fill: bytes, or a size like "40GiB".'
    )
    layout: Annotated[Literal["auto"], AnyCase] | None = honoured(
        None,
        '"auto" chooses the stage, shard groups, expert parallelism, recomputation and offload that are not given.',
        auto_is_value=True,
    )
    layout_sequence: Positive | None = honoured(
        None, "The tokens in a sample, for that choice. By default the model's positions, up to 4,096."
    )
    layout_hardware: PathText | None = honoured(
        None, "A name or a file, as for `dsbackend plan --hardware`. By default the known card most like the job's."
    )
    optimizer_state: Annotated[Literal["8bit"], AnyCase] | None = honoured(
        None, '"8bit" keeps Adam\'s moments in 2.125 bytes a parameter, and not 8.'
    )
    autotp_shards_sequence: bool = honoured(
        True, "Whether automatic tensor parallelism shards the activations between blocks along the sequence."
    )
    ring_size: Positive | None = honoured(
        None, "The part of the sequence-parallel degree that ring attention takes. By default, what Ulysses cannot."
    )

    @property
    def offloads_automatically(self) -> bool:
        return self.offload == "auto" or self.offload_budget is not None

    @field_validator("fused_kernels", mode="before")
    @classmethod
    def _switch_or_names(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
            return value
        if as_bool(value) is None:
            raise ValueError("It should be true, false or a list of kernel names")
        return value
