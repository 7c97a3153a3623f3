"""A job to plan, the layouts that it may take, and the config of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsbackend.config import Config, load_config
from dsbackend.config.root import MICRO, STEPS, TOTAL
from dsbackend.config.zero import ZeroOptimization
from dsbackend.plan.hardware import GIB, USABLE_SHARE, Hardware
from dsbackend.plan.parallelism import Degrees

ANY_FOLDER = "/"  # Enough to work out the costs of offloading to disk. Such a config is never given out.
DEFAULT_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
}


class Choice(NamedTuple):
    """How ZeRO shards and offloads. None leaves a key as the config has it."""

    stage: int
    optimizer: str = "none"  # Where its state is offloaded to.
    weights: str = "none"
    ratio: float = 1.0
    shard_size: int | None = None  # `mics_shard_size`
    node_size: int | None = None  # hpZ
    reuse_distance: int | None = None

    @classmethod
    def of(cls, config: Config) -> "Choice":
        zero = config.zero_optimization
        state = zero.offload_optimizer
        weights = zero.offload_param.device if zero.stage == 3 else "none"
        return cls(zero.stage, state.device, weights, state.ratio if state.is_on else 1.0)

    @property
    def uses_disk(self) -> bool:
        return "nvme" in (self.optimizer, self.weights)


class Recomputation(NamedTuple):
    kind: str = "none"
    share: float = 1.0
    is_offloaded: bool = False

    @classmethod
    def of(cls, config: Config) -> "Recomputation":
        options = config.dsbackend
        return cls(options.recompute, options.recompute_share, options.recompute_offload)


class Layout(NamedTuple):
    degrees: Degrees
    zero: Choice
    micro_batch: int  # Samples.
    steps: int  # Micro-batches in an update.
    recompute: Recomputation = Recomputation()
    schedule: str = "1f1b"

    @property
    def batch(self) -> int:
        return self.micro_batch * self.steps * self.degrees.replicas


@dataclass(frozen=True)
class Job:
    """All that is given, besides the model."""

    raw: dict[str, Any]  # The config that each layout's is made from.
    hardware: Hardware
    gpus: int
    sequence: int  # Tokens in a sample. With 0, activations are left out.
    batch: int | None = None  # Samples in an update. With None, the config's batch sizes stay.
    batch_grows: bool = False  # Whether the batch would grow with the GPUs.
    host_memory: int | None = None
    nvme_path: str | None = None
    has_reference: bool = False
    recomputes_itself: bool = False  # Whether the program switches recomputation on, and not the config.
    num_states: int | None = None  # Of an optimizer that is not the config's.
    config: Config = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", load_config(self.raw))

    @property
    def usable_bytes(self) -> float:
        return self.hardware.memory_gib * GIB * USABLE_SHARE

    @property
    def disk_folder(self) -> str | None:
        zero = self.config.zero_optimization
        return self.nvme_path or zero.offload_optimizer.nvme_path or zero.offload_param.nvme_path

    def has_room(self, on_device: float, on_host: float) -> bool:
        return on_device <= self.usable_bytes and (self.host_memory is None or on_host <= self.host_memory)

    def config_of(self, layout: Layout) -> dict[str, Any]:
        degrees, recompute = layout.degrees, layout.recompute
        keys: dict[str, Any] = {}
        if self.batch:
            keys |= {TOTAL: layout.batch, MICRO: layout.micro_batch, STEPS: layout.steps}
        if degrees.tensor > 1:
            keys["tensor_parallel.autotp_size"] = degrees.tensor
        if degrees.sequence > 1:
            keys["sequence_parallel_size"] = degrees.sequence
        if degrees.expert > 1:
            keys |= {"expert_parallel.enabled": True, "expert_parallel.autoep_size": degrees.expert}
        if degrees.pipeline > 1 and layout.schedule != "dualpipev":  # That one comes with the module's class.
            keys["dsbackend.pipeline_schedule"] = layout.schedule
        if self.recomputes_itself:
            keys |= {"pipeline.activation_checkpoint_interval": 1} if degrees.pipeline > 1 else {}
        elif recompute != (own := Recomputation.of(self.config)):
            keys["dsbackend.recompute"] = recompute.kind
            keys |= {"dsbackend.recompute_share": recompute.share} if recompute.share != own.share else {}
            if recompute.is_offloaded != own.is_offloaded:
                keys["dsbackend.recompute_offload"] = recompute.is_offloaded
        raw = with_keys(with_zero(self.raw, layout.zero, self.disk_folder), keys)
        if degrees.tensor == 1 and raw.get("tensor_parallel") == {"vocab_parallel_lm_head": True}:
            del raw["tensor_parallel"]
        return raw


def with_keys(raw: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with these dotted keys set."""
    changed = dict(raw)
    for key, value in keys.items():
        name, _, rest = key.partition(".")
        changed[name] = with_keys(section_of(changed.get(name)), {rest: value}) if rest else value
    return changed


def with_zero(raw: Mapping[str, Any], choice: Choice, disk_folder: str | None = None) -> dict[str, Any]:
    given = section_of(raw.get("zero_optimization"))
    zero = {key: value for key, value in given.items() if key not in ZeroOptimization.old_switches}
    zero["stage"] = choice.stage
    for key, device in (("offload_optimizer", choice.optimizer), ("offload_param", choice.weights)):
        section = {name: value for name, value in section_of(zero.pop(key, None)).items() if name != "ratio"}
        if device != "none":
            zero[key] = {**section, "device": device}
        if device == "nvme":
            zero[key]["nvme_path"] = disk_folder or ANY_FOLDER
    if choice.ratio != 1:
        zero["offload_optimizer"]["ratio"] = choice.ratio
    keys = {
        "mics_shard_size": choice.shard_size,
        "zero_hpz_partition_size": choice.node_size,
        "stage3_max_reuse_distance": choice.reuse_distance,
    }
    return {**raw, "zero_optimization": zero | {key: value for key, value in keys.items() if value is not None}}


def plannable(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The config without what would decide again at run time. A precision that is left as "auto" becomes 16 bits."""
    raw = dict(raw)
    config = load_config(raw)
    if own := section_of(raw.get("dsbackend")):
        automatic = ("offload", "layout")
        raw["dsbackend"] = {key: value for key, value in own.items() if not key.startswith(automatic)}
    left_open = [name for name in ("bf16", "bfloat16", "fp16") if f"{name}.enabled" in config.auto_keys]
    chosen = left_open[0] if left_open and config.model_dtype == "float32" else None
    return raw | {name: {**raw[name], "enabled": name == chosen} for name in left_open}


def section_of(given: Any) -> Mapping[str, Any]:
    """A valid config may have null or "auto" in a section's place."""
    return given if isinstance(given, Mapping) else {}
