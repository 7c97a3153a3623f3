"""The stages and offloads that a job could use, each as a config with its costs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from dsbackend.config import Config, load_config
from dsbackend.config.source import read_source
from dsbackend.config.zero import ZeroOptimization
from dsbackend.engine.footprint import Training, count_states
from dsbackend.engine.settings import zero_policy
from dsbackend.optim.factory import build_optimizer
from dsbackend.plan.costs import Costs, costs_of
from dsbackend.plan.parallelism import Degrees
from dsbackend.zero.units import Block

USABLE_SHARE = 0.9  # Of a GPU; the rest goes to CUDA, NCCL and fragmentation.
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
        self.config = _filled_in(raw)
        self._blocks, self._degrees, self._raw = blocks, degrees, raw
        zero = self.config.zero_optimization
        self._nvme_path = nvme_path or zero.offload_optimizer.nvme_path or zero.offload_param.nvme_path or "/local_nvme"
        self._num_states = _num_states(self.config)
        self.accumulation_steps = _accumulation_steps(self.config, degrees.replicas)

    @property
    def own_choice(self) -> Choice:
        zero = self.config.zero_optimization
        state, weights = zero.offload_optimizer, zero.offload_param.device if zero.stage == 3 else "none"
        return Choice(zero.stage, state.device, weights, state.ratio if state.is_on else 1.0)

    def row(self, choice: Choice) -> Row:
        raw = self._config_for(choice)
        config, ranks = _filled_in(raw), self._degrees.data
        training = Training(config, zero_policy(config, ranks), ranks, self._num_states, self.accumulation_steps)
        return Row(choice, raw, costs_of(self._blocks, training))

    def rows(self, limits: Limits) -> Iterator[Row]:
        """Where host offload is needed, but not of all the state, a row with the least `ratio` that fits is added."""
        found = {choice: self.row(choice) for choice in dict.fromkeys([*_CHOICES, self.own_choice])}
        on_device = Limits(limits.device)
        for choice, row in found.items():
            could_be_partial = choice == Choice(choice.stage, "cpu") and on_device.allow(row.costs)
            if could_be_partial and not on_device.allow(found[Choice(choice.stage)].costs):
                partial = (self.row(choice._replace(ratio=tenths / 10)) for tenths in range(1, 10))
                least = next((other for other in partial if on_device.allow(other.costs)), None)
                if least and least.choice not in found:
                    yield least
            yield row

    def _config_for(self, choice: Choice) -> dict[str, Any]:
        given = _section(self._raw.get("zero_optimization"))
        zero = {key: value for key, value in given.items() if key not in ZeroOptimization.old_switches}
        zero["stage"] = choice.stage
        for key, device in (("offload_optimizer", choice.optimizer), ("offload_param", choice.weights)):
            section = {name: value for name, value in _section(zero.pop(key, None)).items() if name != "ratio"}
            if device != "none":
                zero[key] = {**section, "device": device} | ({"nvme_path": self._nvme_path} if device == "nvme" else {})
        if choice.ratio != 1:
            zero["offload_optimizer"]["ratio"] = choice.ratio
        return {**self._raw, "zero_optimization": zero}


def base_config(path: str | None, tensor_degree: int) -> tuple[dict[str, Any], int]:
    """The config to vary, and its tensor-parallel degree: the one given, or else the config's."""
    source = path or DEFAULT_CONFIG
    config, raw = load_config(source), dict(read_source(source)[0])
    if tensor_degree > 1:
        raw["tensor_parallel"] = {**_section(raw.get("tensor_parallel")), "autotp_size": tensor_degree}
    return raw, tensor_degree if tensor_degree > 1 else max(config.tensor_parallel.autotp_size, 1)


def _filled_in(raw: dict[str, Any]) -> Config:
    """A precision that is left to the client counts as bf16."""
    config = load_config(raw)
    if config.model_dtype == "float32" and config.leaves_dtype_open:
        section = _section(raw.get("bf16", raw.get("bfloat16")))
        return load_config({**raw, "bf16": {**section, "enabled": True}})
    return config


def _section(given: Any) -> Mapping[str, Any]:
    """A valid config may have null or "auto" in a section's place."""
    return given if isinstance(given, Mapping) else {}


def _num_states(config: Config) -> int:
    if config.optimizer is None:
        return count_states(None)
    param = nn.Parameter(torch.zeros(1, 1))
    return count_states(build_optimizer(config.optimizer.type, config.optimizer.params, [param], {param: "weight"}))


def _accumulation_steps(config: Config, num_replicas: int) -> int:
    if config.train_batch_size is None and config.train_micro_batch_size_per_gpu is None:
        return config.gradient_accumulation_steps or 1  # A client will fill in the sizes.
    return config.batch_sizes(num_replicas).accumulation_steps
