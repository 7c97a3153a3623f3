"""Giving one module a forward of its own, in a way that survives deepcopy, pickle and `inspect.signature`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class Replacement(NamedTuple):
    kernel: str
    # Called as forward(module, *args, **kwargs). A module-level function, or a partial of one, so that it pickles.
    forward: Callable[..., Any]


def layer(kernel: str, fused: Callable[..., Any], *settings: Any) -> Replacement:
    """For a `fused(*settings, module, *inputs)` that returns None when a call is not of the kind that it handles."""
    return Replacement(kernel, functools.partial(_fused_or_original, fused, settings))


def _fused_or_original(
    fused: Callable[..., Any], settings: tuple[Any, ...], module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    output = None if kwargs else fused(*settings, module, *args)
    return type(module).forward(module, *args, **kwargs) if output is None else output


def install(module: nn.Module, replacement: Replacement) -> None:
    if "forward" not in vars(module):
        forward = functools.update_wrapper(functools.partial(replacement.forward, module), module.forward, updated=())
        vars(forward)["fused_kernel"] = replacement.kernel
        module.forward = forward
    elif vars(module.forward)["fused_kernel"] != replacement.kernel:
        del module.forward  # An earlier call selected another kernel for it.
        install(module, replacement)


def has_foreign_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and not hasattr(module.forward, "fused_kernel")


def can_bypass(module: nn.Module, harmless_hooks: tuple[str, ...] = ()) -> bool:
    """Whether we may do a module's work without calling it: it has no patch, and no hooks but from those packages."""
    if "forward" in module.__dict__ or module._backward_hooks or module._backward_pre_hooks:
        return False
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return all(getattr(hook, "__module__", "").startswith(harmless_hooks) for hook in hooks)


def full_name(kind: Any) -> str:
    """Names a class or function of another library without importing that library."""
    return f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
