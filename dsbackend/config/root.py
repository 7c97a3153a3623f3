"""The top level of a config."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import PrivateAttr, field_validator

from dsbackend.config.absent import Compile, Feature, FeatureByPresence, FeatureWithParts
from dsbackend.config.activation_checkpointing import ActivationCheckpointing
from dsbackend.config.backend import Backend
from dsbackend.config.checkpoint import Checkpoint
from dsbackend.config.effects import Effect, KeyEffect
from dsbackend.config.expert_parallel import ExpertParallel
from dsbackend.config.hybrid_engine import HybridEngine
from dsbackend.config.keys import Setting
from dsbackend.config.messages import fault, listing
from dsbackend.config.monitors import FileMonitor, Monitors, Wandb
from dsbackend.config.offload import Aio
from dsbackend.config.optimizer import Optimizer, Scheduler
from dsbackend.config.pipeline import Pipeline
from dsbackend.config.precision import Bf16, DataTypes, Fp16, TorchAutocast
from dsbackend.config.profiling import CommsLogger, FlopsProfiler, Timers
from dsbackend.config.quantization import Quantization
from dsbackend.config.section import Section, honoured, refused, tuning
from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.config.values import Amount, AnyCase, Count, Dtype, Interval, Positive
from dsbackend.config.zero import ZeroOptimization
from dsbackend.errors import ConfigError

TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"

_DIVISION = "Gradients are always divided at a point where they cannot overflow."
_TRANSPORT = "The transport picks the collective."
_REMOVED = "which DeepSpeed has removed too"


@dataclass(frozen=True)
class Origin:
    """Where a config came from, and what reading it found."""

    raw: dict[str, Any] = field(default_factory=dict)
    source: str = "default config"
    warnings: list[str] = field(default_factory=list)
    effects: list[KeyEffect] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)


class BatchSizes(NamedTuple):
    train_batch_size: int
    micro_batch_size: int
    accumulation_steps: int


class Config(Section):
    """A valid config. Get one from `load_config`."""

    injected: ClassVar = (
        # TRL writes these three with dots, which DeepSpeed does not read either.
        {
            "zero_optimization.reduce_bucket_size",
            "zero_optimization.stage3_param_persistence_threshold",
            "zero_optimization.stage3_prefetch_bucket_size",
        },
        # GPT-NeoX passes its own options along.
        {"curriculum_seqlen"},
        {"deepspeed"},
        {"deepspeed_extra_args"},
    )
    hints: ClassVar = {
        "max_grad_norm": "The key for that is gradient_clipping.",
        "monitor_config": "tensorboard, csv_monitor and wandb belong at the top level.",
    }

    train_batch_size: Positive | None = honoured(None, "Samples per update, over all ranks.")
    train_micro_batch_size_per_gpu: Positive | None = honoured(None, "Samples per forward pass on one rank.")
    gradient_accumulation_steps: Positive | None = honoured(None, "Micro-batches per update.")
    gradient_clipping: float = honoured(1.0, "The limit on the gradients' global L2 norm; 0 turns clipping off.")
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], AnyCase] = honoured(
        "mean", "How the ranks' gradients are combined."
    )
    managed_gradient_accumulation: bool = honoured(True, "If false, every `step()` updates the weights.")
    dataloader_drop_last: bool = honoured(False, "The engine's data loader drops a last, short batch.")
    communication_data_type: Dtype | None = honoured(
        None, "The dtype of gradient reductions. If absent, the model's on a few ranks and float32 on many."
    )
    sequence_parallel_size: Positive = honoured(1, "Ranks that share each sequence.")
    data_parallel_size: Positive | None = honoured(
        None, "Ranks that take different samples. With it, gradients add up over a sequence's ranks."
    )
    steps_per_print: Interval = honoured(None, "Log progress every this many updates.")
    wall_clock_breakdown: bool = honoured(False, "Log the time of forward, backward and step.")
    memory_breakdown: bool = honoured(False, "Log the memory in use.")
    dump_state: bool = honoured(False, "Log the whole config at start-up.")
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], AnyCase] | None = honoured(
        None, "The level of the library's logger."
    )
    disable_python_gc: bool = honoured(False, "Turn Python's automatic garbage collection off while training.")
    deterministic_mode: bool = honoured(False, "Use only torch's deterministic algorithms.")

    prescale_gradients: bool = tuning(False, _DIVISION)
    gradient_predivide_factor: Amount = tuning(1.0, _DIVISION)
    seq_parallel_communication_data_type: Dtype = tuning(
        "float32", "`communication_data_type` alone decides the dtype of reductions."
    )
    zero_allow_untested_optimizer: bool = tuning(False, "An optimizer gives the right result or is refused.")
    zero_force_ds_cpu_optimizer: bool = tuning(True, "Offload works with the optimizer that it is given.")
    disable_allgather: bool = tuning(False, _TRANSPORT)
    allgather_size: Count = tuning(500_000_000, "A unit is gathered in one collective.")
    vocabulary_size: Count | None = tuning(None, "DeepSpeed reads it only to warn about alignment.")
    use_data_before_expert_parallelism: bool = tuning(False, "There is one order of ranks.")
    sparse_gradients: bool = tuning(False, "Sparse gradients are reduced as dense ones, with the same result.")
    datastates_ckpt: dict[str, Any] | None = tuning(None, "There is one writer; see `dsbackend.async_checkpoint`.")
    graph_harvesting: bool = tuning(False, "The step replays no captured graphs.")

    optimizer: Optimizer | None = honoured(None, "The optimizer to build, unless `initialize` is given one.")
    scheduler: Scheduler | None = honoured(None, "The learning-rate schedule, unless `initialize` is given one.")
    fp16: Fp16 = honoured(Fp16(), "Mixed precision in float16.")
    bf16: Bf16 = honoured(Bf16(), "Mixed precision in bfloat16.", aliases=("bfloat16",))
    torch_autocast: TorchAutocast = honoured(TorchAutocast(), "Mixed precision by `torch.autocast`.")
    data_types: DataTypes = honoured(DataTypes(), "The dtypes of gradients and buffers.")
    zero_optimization: ZeroOptimization = honoured(ZeroOptimization(), "Sharding and offload.")
    activation_checkpointing: ActivationCheckpointing = honoured(
        ActivationCheckpointing(), "Options of `checkpointing.checkpoint`; the section checkpoints nothing by itself."
    )
    checkpoint: Checkpoint = honoured(Checkpoint(), "Saving and loading.")
    pipeline: Pipeline = honoured(Pipeline(), "Options for a model that is a `PipelineModule`.")
    tensor_parallel: TensorParallel = honoured(TensorParallel(), "Automatic tensor parallelism.")
    expert_parallel: ExpertParallel = honoured(ExpertParallel(), "Expert parallelism for transformers models.")
    tensorboard: FileMonitor = honoured(FileMonitor(), "Record the run for TensorBoard.")
    csv_monitor: FileMonitor = honoured(FileMonitor(), "Record the run in CSV files.")
    wandb: Wandb = honoured(Wandb(), "Record the run in Weights & Biases.")
    comms_logger: CommsLogger = honoured(CommsLogger(), "Measure collectives.")
    flops_profiler: FlopsProfiler = honoured(FlopsProfiler(), "Count floating-point operations.")
    hybrid_engine: HybridEngine = honoured(HybridEngine(), "Faster generation with the model that is being trained.")
    quantization: Quantization = honoured(Quantization(), "Matrix products in 8 bits.")
    dsbackend: Backend = honoured(Backend(), "Options that only dsbackend has. DeepSpeed ignores the section.")

    aio: Aio = tuning(Aio(), "Options of DeepSpeed's disk library.")
    timers: Timers = honoured(Timers(), "Options of `engine.tput_timer`.")
    compile: Compile = tuning(Compile(), "Options of DeepCompile.")

    comet: Feature = refused(Feature(), "The Comet monitor; there are `tensorboard`, `csv_monitor` and `wandb`.")
    autotuning: Feature = refused(Feature(), "Autotuning; `dsbackend plan` tells what fits in memory.")
    data_efficiency: Feature = refused(Feature(), "Curriculum learning, random-LTD and dynamic batches.")
    weight_quantization: FeatureByPresence = refused(FeatureByPresence(), "Weight quantization for inference.")
    amp: Feature = refused(Feature(), f"Apex AMP, {_REMOVED}; use `bf16`, `fp16` or `torch_autocast`.")
    compression_training: FeatureWithParts = refused(FeatureWithParts(), f"Compression training, {_REMOVED}.")
    curriculum_learning: Feature = refused(Feature(), f"Curriculum learning, {_REMOVED}.")
    eigenvalue: Feature = refused(Feature(), f"Eigenvalue estimation, {_REMOVED}.")
    elasticity: Feature = refused(Feature(), f"Elastic batch sizes, {_REMOVED}; see `dsbackend run --min_nodes`.")
    nebula: Feature = refused(Feature(), f"Nebula checkpointing, {_REMOVED}; see `dsbackend.async_checkpoint`.")
    progressive_layer_drop: Feature = refused(Feature(), f"Progressive layer dropping, {_REMOVED}.")
    quantize_training: Feature = refused(Feature(), f"Quantized training (MoQ), {_REMOVED}.")
    sparse_attention: FeatureByPresence = refused(FeatureByPresence(), f"Sparse attention, {_REMOVED}.")

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @field_validator("gradient_clipping")
    @classmethod
    def _zero_is_off(cls, limit: float) -> float:
        if math.isnan(limit):
            raise ValueError("It should be a number, or 0 for no clipping")
        return limit if 0 < limit < math.inf else 0.0

    @field_validator("optimizer", "scheduler")
    @classmethod
    def _absent_without_type(cls, section: Optimizer | Scheduler | None) -> Optimizer | Scheduler | None:
        return section if section and section.type else None

    @property
    def raw(self) -> dict[str, Any]:
        """The dict as it was given."""
        return self._origin.raw

    @property
    def source(self) -> str:
        """The file's path, or what else messages call this config."""
        return self._origin.source

    @property
    def warnings(self) -> list[str]:
        """One line for each thing that was ignored and may be a mistake. The caller prints them."""
        return list(self._origin.warnings)

    @property
    def effects(self) -> list[KeyEffect]:
        """What each key that was written will do, in the order of the file."""
        return list(self._origin.effects)

    @property
    def keys_without_effect(self) -> list[str]:
        """Known keys that were given and change nothing, apart from those in sections that are switched off."""
        return [entry.key for entry in self._origin.effects if entry.effect is Effect.NONE]

    @property
    def auto_settings(self) -> list[Setting]:
        """Keys that still say "auto". Their attributes hold the defaults."""
        return [setting for setting in self._origin.settings if setting.is_auto]

    @property
    def auto_keys(self) -> list[str]:
        return [setting.key for setting in self.auto_settings]

    @property
    def model_dtype(self) -> Literal["float16", "bfloat16", "float32"]:
        if self.fp16.enabled:
            return "float16"
        return "bfloat16" if self.bf16.enabled else "float32"

    @property
    def leaves_dtype_open(self) -> bool:
        """Whether an integration may still switch fp16 or bf16 on."""
        return not {"fp16.enabled", "bf16.enabled", "bfloat16.enabled"}.isdisjoint(self.auto_keys)

    @property
    def monitors(self) -> Monitors:
        return Monitors(tensorboard=self.tensorboard, csv_monitor=self.csv_monitor, wandb=self.wandb)

    def batch_sizes(self, dp: int) -> BatchSizes:
        """Solve total = micro-batch x accumulation steps x `dp` data-parallel ranks for the sizes that are left out."""
        return _solve_batch_sizes(self, dp)

    def error(self, key: str, value: Any, advice: str) -> ConfigError:
        """Word an error about one key. `advice` is a sentence that says what would be right."""
        return ConfigError(listing(self.source, [fault(key, value, advice)]))


def _solve_batch_sizes(config: Config, dp: int) -> BatchSizes:
    """Derive the sizes that the config leaves out. Accumulation is 1 unless it is given or follows from the rest."""
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    steps = config.gradient_accumulation_steps
    ranks = f"data-parallel ranks ({dp})"

    if total is None:
        if micro is None:
            raise _unsolvable(config)
        return BatchSizes(micro * (steps or 1) * dp, micro, steps or 1)

    if micro is None:
        factors = f"{STEPS} ({steps}) x {ranks}" if steps else f"the number of {ranks}"
        return BatchSizes(total, _divide(config, total, (steps or 1) * dp, factors), steps or 1)

    if steps is None:
        return BatchSizes(total, micro, _divide(config, total, micro * dp, f"{MICRO} ({micro}) x {ranks}"))

    expected = micro * steps * dp
    if total != expected:
        raise config.error(
            TOTAL,
            total,
            f"But {MICRO} ({micro}) x {STEPS} ({steps}) x {ranks} is {expected}. "
            f"Set {TOTAL} to {expected}, or leave it out and it will be derived.",
        )
    return BatchSizes(total, micro, steps)


def _divide(config: Config, total: int, divisor: int, factors: str) -> int:
    quotient, remainder = divmod(total, divisor)
    if remainder:
        nearest = " or ".join(str(count * divisor) for count in (quotient, quotient + 1) if count)
        raise config.error(TOTAL, total, f"It should be a multiple of {factors}, such as {nearest}.")
    return quotient


def _unsolvable(config: Config) -> ConfigError:
    for key in (MICRO, TOTAL):
        if key in config.auto_keys:
            return config.error(
                key,
                "auto",
                "A client such as the Hugging Face Trainer fills that in, but none has. "
                f"Write a number for {MICRO} or {TOTAL}.",
            )
    return ConfigError(f'{config.source}: neither {TOTAL} nor {MICRO} is given. Add one, such as "{MICRO}": 1.')
