"""The settings of the parameter groups after a load. The learning rate is the one that the job's schedule gives.

It is stored with the optimizer's state but set by the scheduler, so a load of only one of the two must mend it.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dsbackend._torch_private import last_learning_rates
from dsbackend.checkpoint.deepspeed_format.schedulers import PER_GROUP_KEYS
from dsbackend.checkpoint.job.instances import live_instances
from dsbackend.optim.schedulers import Schedule

Settings = list[dict[str, Any]]  # For each group.

_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_MOMENTA = ("betas", "momentum", "base_momentum", "max_momentum")


def write_settings(optimizer: Optimizer, settings: Settings) -> None:
    """In place, because schedulers and clients hold the same dicts and tensors."""
    for group, values in zip(optimizer.param_groups, settings, strict=True):
        for key, value in values.items():
            if isinstance(group.get(key), Tensor):
                group[key].fill_(value)
            else:
                group[key] = value


def scheduled_settings(scheduler: Any, settings: Settings) -> Settings:
    """A copy of those that the scheduler sets."""
    keys = _RATES + (_MOMENTA if getattr(scheduler, "cycle_momentum", False) else ())
    return [{key: copy.deepcopy(values[key]) for key in keys if key in values} for values in settings]


def with_empty_groups(saved: Any, own: Any, has_params: list[bool]) -> Any:
    """A scheduler's saved state, with `own` values for the groups that DeepSpeed dropped because they are empty."""
    if type(saved) is dict and isinstance(own, dict):
        return {key: with_empty_groups(value, own.get(key), has_params) for key, value in saved.items()}
    if not isinstance(saved, list) or not isinstance(own, list):
        return saved
    if len(saved) == len(own):
        return [with_empty_groups(*pair, has_params) for pair in zip(saved, own, strict=True)]
    if (len(saved), len(own)) != (sum(has_params), len(has_params)):
        return saved
    values = iter(saved)
    return [next(values) if is_saved else value for value, is_saved in zip(own, has_params, strict=True)]


def add_empty_groups(optimizer: Optimizer, has_params: list[bool]) -> None:
    """Like `with_empty_groups`, for the schedulers that user code keeps and loads itself, as the Trainer does."""
    for scheduler in live_instances(LRScheduler):
        if getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is not optimizer.param_groups:
            continue
        for key in PER_GROUP_KEYS:
            saved = getattr(scheduler, key, None)
            if isinstance(saved, list) and saved:  # An empty group's rate has no effect, so any will do.
                setattr(scheduler, key, with_empty_groups(saved, saved[:1] * len(has_params), has_params))


def follow_schedule(optimizer: Optimizer, scheduler: Any, known: Settings) -> None:
    """Set the rates for the scheduler's position. `known` serves for what the scheduler cannot be asked."""
    write_settings(optimizer, scheduled_settings(scheduler, known))
    if isinstance(scheduler, Schedule):
        scheduler.apply()
    elif isinstance(scheduler, LRScheduler) and len(rates := last_learning_rates(scheduler)) == len(known):
        write_settings(optimizer, [{"lr": rate} for rate in rates])


def follow_later_load(optimizer: Optimizer, scheduler: Any, saved: Settings) -> Callable[[], None]:
    """Lightning loads without the scheduler's state and then restores that itself, which changes no rate in torch.

    Returns a function that mends the rates if that has happened in the meantime.
    """

    def observe() -> tuple[str, list[float]]:
        state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else None
        return repr(state), [float(group.get("lr") or 0) for group in optimizer.param_groups]

    def mend() -> None:
        state, rates = observe()
        if state != state_at_load and rates == rates_at_load:
            follow_schedule(optimizer, scheduler, saved)

    state_at_load, rates_at_load = observe()
    return mend
