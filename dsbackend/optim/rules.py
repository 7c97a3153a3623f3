"""What is known about an optimizer's update: whether a kernel can do it, and whether it works on slices.

Both answers are "no" unless the update is certain, because a wrong "yes" changes results silently.
"""

import inspect
from typing import Any

from torch import optim
from torch.optim import Optimizer

from dsbackend._torch_private import OPTIMIZER_UPDATE_METHODS, is_scheduler_wrapper
from dsbackend.optim.kernel_rules import AdagradRule, AdamRule, Rule, SgdRule
from dsbackend.optim.optimizers import ElementwiseOptimizer

_TORCH_RULES: dict[type[Optimizer], Rule] = {
    optim.Adam: AdamRule(),
    # Only torch 2.6 gets this far. Later, AdamW is a subclass of Adam that sets an option of its groups.
    optim.AdamW: AdamRule(decoupled=True),
    optim.SGD: SgdRule(),
    optim.Adagrad: AdagradRule(),
}
_ELEMENTWISE: tuple[type[Optimizer], ...] = (
    ElementwiseOptimizer,
    *_TORCH_RULES,
    optim.Adadelta,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)
_UPDATE_METHODS = (*OPTIMIZER_UPDATE_METHODS, "_update")
_OPTIONS_WITHOUT_KERNEL = ("amsgrad", "differentiable")


def rule_for(optimizer: Optimizer) -> Rule | None:
    """The rule that does exactly what `optimizer.step()` would, if there is one."""
    if has_options_without_kernel(optimizer):
        return None
    if isinstance(optimizer, ElementwiseOptimizer):
        return optimizer.rule if _steps_like(optimizer, ElementwiseOptimizer) else None
    return next((rule for known, rule in _TORCH_RULES.items() if _steps_like(optimizer, known)), None)


def has_options_without_kernel(optimizer: Optimizer) -> bool:
    return any(group.get(option) for group in optimizer.param_groups for option in _OPTIONS_WITHOUT_KERNEL)


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether stepping slices of the flattened parameters gives the same result as stepping the full tensors."""
    return any(_steps_like(optimizer, known) for known in _ELEMENTWISE)


def _steps_like(optimizer: Optimizer, known: type[Optimizer]) -> bool:
    """Whether `optimizer` is a `known` whose step no subclass or patch has changed."""
    if not isinstance(optimizer, known):
        return False
    # torch's schedulers wrap the instance's step only to notice that it was called.
    if "step" in vars(optimizer) and not is_scheduler_wrapper(optimizer.step):
        return False
    for name in _UPDATE_METHODS:
        if hasattr(known, name):
            definition = _definition(getattr(optimizer, name))
            if definition is not _definition(getattr(known, name)) or not _is_library_code(definition):
                return False
    return True


def _definition(method: Any) -> object:
    # torch wraps each class's step for its profiler, so equal methods differ on the outside.
    # A wrapper from user code may change the update, so it is not looked through.
    return inspect.unwrap(getattr(method, "__func__", method), stop=lambda wrapper: not _is_library_code(wrapper))


def _is_library_code(function: object) -> bool:
    # Not by `__module__`, which `functools.wraps` copies.
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(("torch.", "dsbackend."))
