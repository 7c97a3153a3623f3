"""DeepSpeed's five learning-rate schedules.

They count `last_batch_iteration` from -1 and are stepped after each update, so update n runs with the count n - 2.
They are not torch `LRScheduler`s, which count from 0 and patch the optimizer's `step`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer

from dsbackend.errors import ConfigError
from dsbackend.log import logger

PerGroup = float | Sequence[float]
"""One value for all parameter groups, or one for each."""

WARMUP_TYPES = ("log", "linear")
_ONE_CYCLE_BETA2 = 0.99


class Schedule(ABC):
    """Holds the count and writes `get_lr()` into the optimizer's groups."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        inner = optimizer if isinstance(optimizer, Optimizer) else getattr(optimizer, "optimizer", None)
        if not isinstance(inner, Optimizer):
            raise TypeError(f"{type(self).__name__} needs a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
        self.optimizer = inner
        self.last_batch_iteration = _count("last_batch_iteration", last_batch_iteration, minimum=-1)

    @abstractmethod
    def get_lr(self) -> list[float]:
        """Each group's rate at the current count."""

    def get_last_lr(self) -> list[float]:
        """The rates that the next update will use."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None, *, batch_iteration: int | None = None) -> None:
        """Advance by one, or jump to a count. DeepSpeed's classes disagree on the argument's name."""
        target = batch_iteration if last_batch_iteration is None else last_batch_iteration
        self.last_batch_iteration = self.last_batch_iteration + 1 if target is None else target
        self._write()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        """Restore the count. The current rates are part of the optimizer's state."""
        self.last_batch_iteration = sd["last_batch_iteration"]

    def apply(self) -> None:
        """Give the optimizer's groups the values for the current count."""
        if self.last_batch_iteration == -1:
            self._start()
        else:
            self._write()

    def _start(self) -> None:
        # A resumed schedule leaves the optimizer's restored rates alone.
        if self.last_batch_iteration == -1:
            self._write()

    def _write(self) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)  # A compiled optimizer has captured this tensor.
            else:
                group["lr"] = lr

    def _per_group(self, name: str, value: PerGroup) -> list[float]:
        num_groups = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * num_groups
        if len(values) != num_groups:
            raise ConfigError(
                f"{name} has {len(values)} values, {values}, but the optimizer has {num_groups} parameter groups. "
                "Give one number, or one for each group."
            )
        return [_number(name, item) for item in values]


class _WarmupSchedule(Schedule):
    """A schedule that opens with a ramp from 0 to 1."""

    def __init__(self, optimizer: Optimizer, num_steps: int, warmup_type: str, last_batch_iteration: int) -> None:
        super().__init__(optimizer, last_batch_iteration)
        # The Trainer fills in 0 when there is no warm-up, and the logarithmic ramp needs two steps.
        self.warmup_num_steps = max(2, _count("warmup_num_steps", num_steps, minimum=0))
        if warmup_type not in WARMUP_TYPES:
            logger.warning(f"warmup_type is {warmup_type!r}, which is neither 'log' nor 'linear'. Using 'log'.")
            warmup_type = "log"
        self.warmup_type = warmup_type

    def _is_warming_up(self) -> bool:
        return self.last_batch_iteration < self.warmup_num_steps

    def _ramp(self) -> float:
        if self.warmup_type == "linear":
            return self.last_batch_iteration / self.warmup_num_steps
        return math.log(self.last_batch_iteration + 1) / math.log(self.warmup_num_steps)


class WarmupLR(_WarmupSchedule):
    """Rises from `warmup_min_lr` to `warmup_max_lr` (by default the optimizer's own rates) and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.min_lrs = self._per_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._per_group("warmup_max_lr", self.get_last_lr() if warmup_max_lr is None else warmup_max_lr)
        self._start()

    def get_lr(self) -> list[float]:
        gamma = 0.0 if self.last_batch_iteration < 0 else self._get_gamma()
        return _between(self.min_lrs, self.max_lrs, gamma)

    def _get_gamma(self) -> float:
        """How far the rate is from the minimum to the maximum. Programs override this, under this name."""
        return self._ramp() if self._is_warming_up() else 1.0


class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a straight line to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _get_gamma(self) -> float:
        if self._is_warming_up():
            return self._ramp()
        steps_left = max(0, self.total_num_steps - self.last_batch_iteration)
        return steps_left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_WarmupSchedule):
    """Scales each group's own rate: a warm-up, then half a cosine down to `cos_min_ratio`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        self.warmup_min_ratio = _number("warmup_min_ratio", warmup_min_ratio)
        self.cos_min_ratio = _number("cos_min_ratio", cos_min_ratio)
        self.org_lrs = self._per_group("lr", self.get_last_lr())
        self._start()

    def get_lr(self) -> list[float]:
        ratio = self.get_lr_ratio()
        return [lr * ratio for lr in self.org_lrs]

    def get_lr_ratio(self) -> float:
        if self.last_batch_iteration < 0:
            return 0.0
        if self._is_warming_up():
            return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._ramp()
        steps_done = self.last_batch_iteration - self.warmup_num_steps + 1
        progress = min(1.0, steps_done / max(1, self.total_num_steps - self.warmup_num_steps))
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * progress)) / 2


class LRRangeTest(Schedule):
    """Raises the rate without end, to find where training diverges."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lr = self._per_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = _count("lr_range_test_step_size", lr_range_test_step_size, minimum=1)
        self.step_rate = _number("lr_range_test_step_rate", lr_range_test_step_rate, minimum=-math.inf)
        self.staircase = lr_range_test_staircase
        self._start()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        factor = 1 + self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [lr * factor for lr in self.min_lr]


class OneCycle(Schedule):
    """One rise and fall of the rate, with Adam's beta1 moving the other way, and then a slow decay."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        self.first_step_size = _number("cycle_first_step_size", cycle_first_step_size, minimum=1)
        self.second_step_size = _number("cycle_second_step_size", cycle_second_step_size)
        self.total_size = self.first_step_size + self.second_step_size
        # The default of the command-line flags, -1, means no stairs, as 0 does.
        self.first_stair_count = _number("cycle_first_stair_count", cycle_first_stair_count, minimum=-math.inf)
        self.second_stair_count = _number("cycle_second_stair_count", cycle_second_stair_count, minimum=-math.inf)
        self.decay_step_size = _number("decay_step_size", decay_step_size)
        self.decay_lr_rate = _number("decay_lr_rate", decay_lr_rate, minimum=-math.inf)
        self.decay_mom_rate = _number("decay_mom_rate", decay_mom_rate, minimum=-math.inf)
        self.min_lrs = self._per_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._per_group("cycle_max_lr", cycle_max_lr)
        self._min_beta1s = self._per_group("cycle_min_mom", cycle_min_mom)
        self._max_beta1s = self._per_group("cycle_max_mom", cycle_max_mom)
        self.cycle_momentum = cycle_momentum and "betas" in self.optimizer.defaults
        if cycle_momentum and not self.cycle_momentum:
            logger.warning(f"cycle_momentum has no effect: {type(self.optimizer).__name__} has no betas.")
        self._start()

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < self.total_size:
            return _between(self.min_lrs, self.max_lrs, self._height())
        return [lr / self._decay(self.decay_lr_rate) for lr in self.min_lrs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Each group's betas at the current count, or None if they are not cycled."""
        if not self.cycle_momentum:
            return None
        if self.last_batch_iteration < self.total_size:
            beta1s = _between(self._max_beta1s, self._min_beta1s, self._height())
        else:
            beta1s = [beta1 * self._decay(self.decay_mom_rate) for beta1 in self._max_beta1s]
        return [(beta1, _ONE_CYCLE_BETA2) for beta1 in beta1s]

    def _start(self) -> None:
        super()._start()
        if self.last_batch_iteration == -1 and self.cycle_momentum:
            # DeepSpeed runs the first update at the minimum, though the cycle starts from the maximum.
            self._write_betas([(beta1, _ONE_CYCLE_BETA2) for beta1 in self._min_beta1s])

    def _write(self) -> None:
        super()._write()
        self._write_betas(self.get_mom() or [])

    def _write_betas(self, betas_by_group: list[tuple[float, float]]) -> None:
        for group, betas in zip(self.optimizer.param_groups, betas_by_group, strict=False):
            group["betas"] = betas

    def _height(self) -> float:
        """0 at the ends of the cycle and 1 at its peak."""
        position = (self.last_batch_iteration + 1) % self.total_size
        if position <= self.first_step_size:
            distance, length, stairs = position, self.first_step_size, self.first_stair_count
        else:
            distance, length, stairs = self.total_size - position, self.second_step_size, self.second_stair_count
        return math.floor(distance * stairs / length) / stairs if stairs > 0 else distance / length

    def _decay(self, rate: float) -> float:
        if not self.decay_step_size:
            return 1.0
        return 1 + rate * (self.last_batch_iteration + 1 - self.total_size) / self.decay_step_size


SCHEDULES: dict[str, type[Schedule]] = {
    schedule.__name__: schedule for schedule in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
}
VALID_LR_SCHEDULES = list(SCHEDULES)


def _between(starts: list[float], ends: list[float], fraction: float) -> list[float]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]


def _number(name: str, value: Any, minimum: float = 0) -> float:
    if isinstance(value, torch.Tensor):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= minimum:
        bound = f" of at least {minimum}" if math.isfinite(minimum) else ""
        raise ConfigError(f"{name} is {value!r}, but it must be a number{bound}.")
    return value if isinstance(value, int) else float(value)


def _count(name: str, value: Any, minimum: int) -> int:
    number = _number(name, value, minimum)
    if not float(number).is_integer():
        raise ConfigError(f"{name} is {value!r}, but it must be a whole number of steps.")
    return int(number)
