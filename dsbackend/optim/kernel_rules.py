"""Rules: an optimizer's update as one kernel call, on any slice of its parameters, with the caller's state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dsbackend_kernels as kernels
from dsbackend.errors import UsageError

ParamGroup = dict[str, Any]
State = Mapping[str, Any]  # Tensors, or for Adam also `QuantizedMoment`s.
Kernel = Callable[[], None]  # With all of its arguments.


class Rule(ABC):
    """Reads the hyperparameters from the group in every `bind`, because schedulers change them there."""

    @abstractmethod
    def state_names(self, group: ParamGroup) -> tuple[str, ...]:
        """The state tensors, each of the parameter's size, that the kernel needs."""

    def initial_value(self, name: str, group: ParamGroup) -> float:
        """What fills a state tensor before the first step."""
        return 0.0

    def bind(
        self,
        group: ParamGroup,
        step: int,
        param: Tensor,
        grad: Tensor,
        state: State,
        *,
        grad_scale: Tensor | None = None,
        out: Tensor | None = None,
        seed: int = 0,
        keep_edits: bool = False,
    ) -> Kernel:
        """The call that updates `param` and `state` in place. `step` counts from 1; the options are the kernels'."""
        if group.get("maximize"):
            grad_scale = grad.new_full((), -1, dtype=torch.float32) if grad_scale is None else -grad_scale
        lr, weight_decay = float(group["lr"]), float(group["weight_decay"])
        options = {"grad_scale": grad_scale, "out": out, "seed": seed, "keep_edits": keep_edits}
        return self._bind(group, step, param, grad, state, lr=lr, weight_decay=weight_decay, **options)

    @abstractmethod
    def _bind(self, group: ParamGroup, step: int, param: Tensor, grad: Tensor, state: State, **common: Any) -> Kernel:
        """`common` holds the arguments that all kernels take."""


@dataclass(frozen=True)
class AdamRule(Rule):
    decoupled: bool | None = None
    """Whether weight decay is AdamW's. None leaves it to each group, as torch does."""

    def state_names(self, group: ParamGroup) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def _bind(self, group: ParamGroup, step: int, param: Tensor, grad: Tensor, state: State, **common: Any) -> Kernel:
        return partial(
            kernels.adam_step,
            param,
            grad,
            state["exp_avg"],
            state["exp_avg_sq"],
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=group["eps"],
            step=step,
            decoupled=group.get("decoupled_weight_decay", False) if self.decoupled is None else self.decoupled,
            bias_correction=bool(group.get("bias_correction", True)),
            **common,
        )


@dataclass(frozen=True)
class LionRule(Rule):
    def state_names(self, group: ParamGroup) -> tuple[str, ...]:
        return ("exp_avg",)

    def _bind(self, group: ParamGroup, step: int, param: Tensor, grad: Tensor, state: State, **common: Any) -> Kernel:
        beta1, beta2 = group["betas"]
        return partial(
            kernels.lion_step, param, grad, state["exp_avg"], beta1=float(beta1), beta2=float(beta2), **common
        )


@dataclass(frozen=True)
class AdagradRule(Rule):
    state_name: str = "sum"

    def state_names(self, group: ParamGroup) -> tuple[str, ...]:
        return (self.state_name,)

    def initial_value(self, name: str, group: ParamGroup) -> float:
        return group.get("initial_accumulator_value", 0.0)

    def _bind(self, group: ParamGroup, step: int, param: Tensor, grad: Tensor, state: State, **common: Any) -> Kernel:
        common["lr"] /= 1 + (step - 1) * group.get("lr_decay", 0.0)
        return partial(kernels.adagrad_step, param, grad, state[self.state_name], eps=group["eps"], **common)


@dataclass(frozen=True)
class SgdRule(Rule):
    def state_names(self, group: ParamGroup) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _bind(self, group: ParamGroup, step: int, param: Tensor, grad: Tensor, state: State, **common: Any) -> Kernel:
        if group["momentum"] and "momentum_buffer" not in state:
            raise UsageError(
                f"SGD's momentum is now {group['momentum']}, but it was 0 when the optimizer's state was allocated. "
                "Build SGD with a momentum above 0 if a scheduler is going to change it."
            )
        return partial(
            kernels.sgd_step,
            param,
            grad,
            state.get("momentum_buffer"),
            momentum=float(group["momentum"]),
            dampening=float(group["dampening"]),
            nesterov=group["nesterov"],
            step=step,
            **common,
        )
