"""DeepSpeed's optimizer classes, with its signatures, on our one-pass kernels.

A kernel picks its implementation by the tensors' device, so the "Fused" and the "CPU" classes both run anywhere.
Under the engine only their groups and their rule are used; `step` is for user code that has no engine.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

import dsbackend_kernels as kernels
from dsbackend._torch_private import add_param_group
from dsbackend.config.values import plain_sequence
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.optim.kernel_rules import AdagradRule, AdamRule, LionRule, ParamGroup, Rule


class TensorwiseOptimizer(Optimizer):
    """Checks its groups, and updates each parameter that has a gradient with `_update`."""

    set_grad_none = True
    fp32_optimizer_states = False

    def add_param_group(self, param_group: ParamGroup) -> None:
        for settings in (self.defaults, param_group):
            if "betas" in settings:  # A checkpoint can hold a list, but not every library's sequence.
                settings["betas"] = plain_sequence(settings["betas"])
        _check_hyperparameters(type(self).__name__, {**self.defaults, **param_group})
        add_param_group(self, param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is None:
                        continue
                    if param.grad.is_sparse:
                        raise UnsupportedError(
                            f"{type(self).__name__} got a sparse gradient. Build the embedding with sparse=False."
                        )
                    self._update(group, param, param.grad)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if not self.fp32_optimizer_states:
            return
        # torch has cast the state to each parameter's dtype, which rounds that of 16-bit parameters.
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                for name, saved in state_dict["state"].get(index, {}).items():
                    if name != "step":
                        self.state[param][name] = saved.to(param.device, torch.float32, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only the groups and the state, so a copy would lose options such as adam_w_mode.
        options = {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "step"}
        return {**options, **super().__getstate__()}

    def _update(self, group: ParamGroup, param: Tensor, grad: Tensor) -> None:
        raise NotImplementedError

    def _state(self, param: Tensor, name: str, initial_value: float = 0.0) -> Tensor:
        state = self.state[param]
        if name not in state:
            dtype = torch.float32 if self.fp32_optimizer_states else param.dtype
            state[name] = torch.full(param.shape, initial_value, dtype=dtype, device=param.device)
        state[name] = state[name].contiguous()
        return state[name]

    def _count_step(self, param: Tensor) -> int:
        step = self.state[param]["step"] = int(self.state[param].get("step", 0)) + 1
        return step

    def _apply_rule(self, rule: Rule, group: ParamGroup, param: Tensor, grad: Tensor) -> None:
        names = rule.state_names(group)
        state = {name: self._state(param, name, rule.initial_value(name, group)) for name in names}
        step = self._count_step(param)
        with _contiguous(param) as dense:
            rule.bind(group, step, dense, grad.contiguous(), state, seed=step)()


class ElementwiseOptimizer(TensorwiseOptimizer):
    """An optimizer that is nothing but its rule."""

    @property
    def rule(self) -> Rule:
        raise NotImplementedError

    def _update(self, group: ParamGroup, param: Tensor, grad: Tensor) -> None:
        self._apply_rule(self.rule, group, param, grad)


class _Adam(ElementwiseOptimizer):
    adam_w_mode: bool

    @property
    def rule(self) -> Rule:
        return AdamRule(decoupled=bool(self.adam_w_mode))


class FusedAdam(_Adam):
    """Adam. Weight decay is decoupled (AdamW) unless `adam_w_mode` is false.

    Args:
        params: Parameters, or dicts that describe groups of them.
        lr: The learning rate.
        bias_correction: Whether to correct the moments for their start at zero.
        betas: The decay rates of the first and the second moment.
        eps: Added to the denominator.
        adam_w_mode: Whether weight decay is decoupled, as in AdamW. If False it is L2.
        weight_decay: The rate of weight decay.
        amsgrad: Must be False.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad))
        self.adam_w_mode = adam_w_mode
        self.set_grad_none = set_grad_none


class DeepSpeedCPUAdam(_Adam):
    """`FusedAdam` under the argument names of DeepSpeed's host optimizer, with fp32 state for 16-bit weights.

    Args:
        model_params: Parameters, or dicts that describe groups of them.
        lr: The learning rate.
        bias_correction: Whether to correct the moments for their start at zero.
        betas: The decay rates of the first and the second moment.
        eps: Added to the denominator.
        weight_decay: The rate of weight decay.
        amsgrad: Must be False.
        adamw_mode: Whether weight decay is decoupled, as in AdamW. If False it is L2.
        fp32_optimizer_states: Whether 16-bit parameters get fp32 state, when there is no engine.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad))
        self.adam_w_mode = adamw_mode
        self.fp32_optimizer_states = fp32_optimizer_states


class _Lion(ElementwiseOptimizer):
    @property
    def rule(self) -> Rule:
        return LionRule()


class FusedLion(_Lion):
    """Lion: the sign of the momentum, with decoupled weight decay.

    Args:
        params: Parameters, or dicts that describe groups of them.
        lr: The learning rate.
        betas: The momentum's weight in the update, and its decay rate.
        weight_decay: The rate of weight decay.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.set_grad_none = set_grad_none


class DeepSpeedCPULion(_Lion):
    """`FusedLion` with fp32 state.

    Args:
        model_params: Parameters, or dicts that describe groups of them.
        lr: The learning rate.
        betas: The momentum's weight in the update, and its decay rate.
        weight_decay: The rate of weight decay.
        fp32_optimizer_states: Whether 16-bit parameters get fp32 state, when there is no engine.
        adamw_mode: Has no meaning for Lion. Accelerate passes it to every class.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,
    ) -> None:
        super().__init__(model_params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.fp32_optimizer_states = fp32_optimizer_states


class DeepSpeedCPUAdagrad(ElementwiseOptimizer):
    """Adagrad with L2 weight decay.

    Args:
        model_params: Parameters, or dicts that describe groups of them.
        lr: The learning rate.
        eps: Added to the denominator.
        weight_decay: The rate of weight decay.
        amsgrad: Must be False.
        fp32_optimizer_states: Whether 16-bit parameters get fp32 state, when there is no engine.
        adamw_mode: Must be False, which Accelerate passes.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,
    ) -> None:
        if adamw_mode:
            raise UnsupportedError("adamw_mode is true, but Adagrad has no decoupled weight decay. Leave it out.")
        super().__init__(model_params, {"lr": lr, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad})
        self.fp32_optimizer_states = fp32_optimizer_states

    @property
    def rule(self) -> Rule:
        return AdagradRule(state_name="exp_avg_sq")


class FusedLamb(TensorwiseOptimizer):
    """Lamb: Adam's direction, scaled for each tensor by the ratio of the weights' norm to the direction's.

    Args:
        params: Parameters, or dicts that describe groups of them.
        lr: The learning rate.
        bias_correction: Whether to correct the moments for their start at zero.
        betas: The decay rates of the first and the second moment.
        eps: Added to the denominator.
        eps_inside_sqrt: Whether `eps` is added before the square root.
        weight_decay: The rate of weight decay.
        max_grad_norm: Must be 0. Set `gradient_clipping` in the config.
        max_coeff: The largest trust ratio.
        min_coeff: The smallest trust ratio.
        amsgrad: Must be False.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if max_grad_norm:
            raise UnsupportedError(f"max_grad_norm is {max_grad_norm}. Set gradient_clipping in the config instead.")
        defaults = _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad)
        super().__init__(params, {**defaults, "max_coeff": max_coeff, "min_coeff": min_coeff})
        self.eps_inside_sqrt = eps_inside_sqrt
        self.lamb_coeffs: list[Tensor] = []

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.lamb_coeffs.clear()
        return super().step(closure)

    def get_lamb_coeffs(self) -> list[float]:
        """The ratios that the last step used. Under ZeRO, those of the tensors that this rank updates."""
        return [coefficient.item() for coefficient in self.lamb_coeffs]

    def _update(self, group: ParamGroup, param: Tensor, grad: Tensor) -> None:
        with _contiguous(param) as dense:
            coefficient = kernels.lamb_step(
                dense,
                grad.contiguous(),
                self._state(param, "exp_avg"),
                self._state(param, "exp_avg_sq"),
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                step=self._count_step(param),
                bias_correction=bool(group["bias_correction"]),
                eps_inside_sqrt=self.eps_inside_sqrt,
                min_coeff=group["min_coeff"],
                max_coeff=group["max_coeff"],
            )
        self.lamb_coeffs.append(coefficient)


def _adam_defaults(
    lr: float, bias_correction: bool, betas: tuple[float, float], eps: float, weight_decay: float, amsgrad: bool
) -> ParamGroup:
    return {
        "lr": lr,
        "bias_correction": bias_correction,
        "betas": betas,
        "eps": eps,
        "weight_decay": weight_decay,
        "amsgrad": amsgrad,
    }


def _check_hyperparameters(owner: str, group: ParamGroup) -> None:
    if group.get("amsgrad"):
        raise UnsupportedError(
            f'amsgrad is true, which {owner} does not have. Use torch\'s Adam ("torch_adam": true in optimizer.params).'
        )
    for name in ("lr", "eps", "weight_decay"):
        value = group.get(name, 0.0)
        if not _is_within(value, 0.0, float("inf")):
            raise ConfigError(f"{name} is {value!r}, but {owner} needs a finite number that is not negative.")
    betas = group.get("betas", (0.0, 0.0))
    if not (isinstance(betas, list | tuple) and len(betas) == 2 and all(_is_within(beta, 0.0, 1.0) for beta in betas)):
        raise ConfigError(f"betas is {betas!r}, but {owner} needs two numbers from 0 up to, not including, 1.")


def _is_within(value: Any, low: float, high: float) -> bool:
    return hasattr(value, "__float__") and low <= float(value) < high


@contextmanager
def _contiguous(param: Tensor) -> Iterator[Tensor]:
    """The parameter as the kernels take it. One in channels-last order is copied there and back."""
    dense = param.contiguous()
    yield dense
    if dense is not param:
        param.copy_(dense)
