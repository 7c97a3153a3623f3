"""torch's step hooks, from either optimizer.

They run around the update and see the model's own weights, so what they write is kept like any other write (see Note
[Writes to weights]). At stage 3 they run as a pass, in which a partitioned weight is gathered when it is used.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from dsbackend._torch_private import step_hooks
from dsbackend.zero.gradients_outside import before_any_step
from dsbackend.zero.runtime import Runtime

Closure = Callable[[], Any]
StepHook = Callable[..., Any]


def run_pre_hooks(returned: Optimizer, given: Optimizer, runtime: Runtime, closure: Closure | None) -> Closure | None:
    """Returns the closure, which a hook may replace."""
    everywhere, _ = step_hooks(None)
    hooks = _bound(given, everywhere) + _bound(given, step_hooks(given)[0]) + _bound(returned, step_hooks(returned)[0])
    if hooks:
        with runtime.user_pass("the optimizer's step pre-hooks"):
            for optimizer, hook in hooks:
                if result := hook(optimizer, (optimizer,), {"closure": closure} if closure else {}):
                    (_, *args), kwargs = result
                    closure = args[0] if args else kwargs.get("closure")
    return closure


def run_post_hooks(returned: Optimizer, given: Optimizer, runtime: Runtime, has_stepped: bool) -> None:
    """After an overflow the given optimizer has not stepped, so as with torch's `GradScaler` its hooks do not run."""
    _, everywhere = step_hooks(None)
    own = step_hooks(given)[1] if has_stepped else {}
    hooks = _bound(returned, step_hooks(returned)[1]) + _bound(given, own) + _bound(given, everywhere)
    if hooks:
        with runtime.user_pass("the optimizer's step post-hooks"):
            for optimizer, hook in hooks:
                hook(optimizer, (optimizer,), {})


def _bound(optimizer: Optimizer, hooks: dict[int, StepHook]) -> list[tuple[Optimizer, StepHook]]:
    return [(optimizer, hook) for hook in hooks.values() if hook is not before_any_step]
