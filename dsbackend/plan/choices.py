"""The stages and offloads that a job could use, each as a config with its costs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from dsbackend.config import Config, load_config
from dsbackend.config.root import STEPS
from dsbackend.config.source import read_source
from dsbackend.config.zero import ZeroOptimization
from dsbackend.optim.factory import build_optimizer
from dsbackend.plan.costs import Costs, costs_of
from dsbackend.plan.footprint import Training, count_states
from dsbackend.plan.parallelism import Degrees
from dsbackend.plan.requirements import can_run, check_optimizer_fits
from dsbackend.sharding.degrees import batch_ranks
from dsbackend.zero.policy import zero_policy
from dsbackend.zero.units import Block

USABLE_SHARE = 0.9  # Of a GPU; the rest goes to CUDA, NCCL and fragmentation.
_ANY_FOLDER = "/"  # Enough to work out a row's costs. Such a config is never given out.
DEFAULT_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
}


class Choice(NamedTuple):
    stage: int
    optimizer: str = "none"  # Where its state is offloaded to.
    weights: str = "none"
    ratio: float = 1.0


class Row(NamedTuple):
    choice: Choice
    config: dict[str, Any]
    costs: Costs


_CHOICES = [
    *(Choice(stage) for stage in range(4)),
    *(Choice(stage, "cpu") for stage in (1, 2, 3)),
    Choice(3, "cpu", "cpu"),
    *(Choice(stage, "nvme") for stage in (2, 3)),
    Choice(3, "nvme", "cpu"),
    Choice(3, "nvme", "nvme"),
]


@dataclass(frozen=True)
class Limits:
    """Per rank, in bytes. None is no limit."""

    device: int | None = None  # What is left for state and buffers.
    host: int | None = None

    def allow(self, costs: Costs) -> bool:
        fits_device = self.device is None or costs.state + costs.buffers <= self.device
        return fits_device and (self.host is None or costs.host <= self.host)


class Planner:
    """Varies the stage and the offload sections of one config, and leaves the rest of it as it is."""

    def __init__(
        self, blocks: list[Block], raw: dict[str, Any], degrees: Degrees, nvme_path: str | None = None
    ) -> None:
        raw = _with_precision(raw)
        self.config = load_config(raw)
        self._blocks = blocks
        self._degrees = degrees
        self._raw = raw
        zero = self.config.zero_optimization
        self.nvme_path = nvme_path or zero.offload_optimizer.nvme_path or zero.offload_param.nvme_path
        self._optimizer = _optimizer_of(self.config)
        check_optimizer_fits(self._optimizer, self.config, degrees)
        self.accumulation_steps = _accumulation_steps(self.config, degrees)

    @property
    def own_choice(self) -> Choice:
        zero = self.config.zero_optimization
        state = zero.offload_optimizer
        weights = zero.offload_param.device if zero.stage == 3 else "none"
        return Choice(zero.stage, state.device, weights, state.ratio if state.is_on else 1.0)

    def row(self, choice: Choice) -> Row:
        raw = self._config_for(choice)
        config = load_config(raw)
        ranks = self._degrees.data
        num_states = count_states(self._optimizer)
        training = Training(config, zero_policy(config, ranks), self._degrees.dims, num_states, self.accumulation_steps)
        return Row(choice, raw, costs_of(self._blocks, training))

    def rows(self, limits: Limits) -> Iterator[Row]:
        """The choices that the engine takes.

        Where host offload is needed, but not of all the state, a row with the least `ratio` that fits is added.
        """
        choices = dict.fromkeys([*_CHOICES, self.own_choice])
        found = {choice: self.row(choice) for choice in choices if self._can_run(choice)}
        on_device = Limits(limits.device)
        for choice, row in found.items():
            could_be_partial = choice == Choice(choice.stage, "cpu") and on_device.allow(row.costs)
            if could_be_partial and not on_device.allow(found[Choice(choice.stage)].costs):
                partial = (self.row(choice._replace(ratio=tenths / 10)) for tenths in range(1, 10))
                least = next((other for other in partial if on_device.allow(other.costs)), None)
                if least and least.choice not in found:
                    yield least
            yield row

    def _can_run(self, choice: Choice) -> bool:
        return can_run(self._optimizer, load_config(self._config_for(choice)), self._degrees)

    def _config_for(self, choice: Choice) -> dict[str, Any]:
        given = _section(self._raw.get("zero_optimization"))
        zero = {key: value for key, value in given.items() if key not in ZeroOptimization.old_switches}
        zero["stage"] = choice.stage
        for key, device in (("offload_optimizer", choice.optimizer), ("offload_param", choice.weights)):
            section = {name: value for name, value in _section(zero.pop(key, None)).items() if name != "ratio"}
            if device != "none":
                zero[key] = {**section, "device": device}
            if device == "nvme":
                zero[key]["nvme_path"] = self.nvme_path or _ANY_FOLDER
        if choice.ratio != 1:
            zero["offload_optimizer"]["ratio"] = choice.ratio
        return {**self._raw, "zero_optimization": zero}


def base_config(path: str | None, degrees: Degrees, schedule: str | None, is_checkpointed: bool) -> dict[str, Any]:
    """The config to vary, with every option of the command that has a key. Degrees of 1 leave the config's own."""
    raw = dict(read_source(path or DEFAULT_CONFIG)[0])
    config = load_config(path or DEFAULT_CONFIG)

    def put(section: str, key: str, value: Any) -> None:
        raw[section] = {**_section(raw.get(section)), key: value}

    if degrees.tensor > 1:
        put("tensor_parallel", "autotp_size", degrees.tensor)
    if degrees.expert > 1:
        put("expert_parallel", "enabled", True)
        put("expert_parallel", "autoep_size", degrees.expert)
    if degrees.sequence > 1:
        raw["sequence_parallel_size"] = degrees.sequence
    if schedule:
        put("dsbackend", "pipeline_schedule", schedule)
    if degrees.pipeline > 1 and is_checkpointed:
        put("pipeline", "activation_checkpoint_interval", 1)
    if config.dsbackend.offloads_automatically:  # It would move the state elsewhere than the plan has it.
        raw["dsbackend"] = {key: value for key, value in raw["dsbackend"].items() if not key.startswith("offload")}
    return raw


def _with_precision(raw: dict[str, Any]) -> dict[str, Any]:
    """A precision that is left as "auto" becomes 16 bits. It is written down, because every size depends on it."""
    config = load_config(raw)
    left_open = [name for name in ("bf16", "bfloat16", "fp16") if f"{name}.enabled" in config.auto_keys]
    chosen = left_open[0] if left_open and config.model_dtype == "float32" else None
    return raw | {name: {**raw[name], "enabled": name == chosen} for name in left_open}


def _section(given: Any) -> Mapping[str, Any]:
    """A valid config may have null or "auto" in a section's place."""
    return given if isinstance(given, Mapping) else {}


def _optimizer_of(config: Config) -> Optimizer | None:
    if config.optimizer is None:
        return None
    param = nn.Parameter(torch.zeros(1, 1))
    return build_optimizer(config.optimizer.type, config.optimizer.params, [param], {param: "weight"})


def _accumulation_steps(config: Config, degrees: Degrees) -> int:
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    if STEPS in config.auto_keys and not (total and micro):
        return 2  # An integration may choose any number, and from two on the memory is the same.
    if total is None and micro is None:
        return config.gradient_accumulation_steps or 1  # An integration will fill in the sizes.
    tensor_size = degrees.tensor if degrees.pipeline == 1 else 1
    return config.batch_sizes(batch_ranks(config, degrees.replicas, tensor_size)).accumulation_steps
