"""A kernel that might replace part of a module, together with the check that decides whether it does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.patching.forwards import Forward
from dsbackend.patching.probe import Probe, tensors_in
from dsbackend_kernels.backends import use_backend

_ANY_WIDTH = 8


class Candidate(NamedTuple):
    kernel: str
    function: Forward  # As a forward, it takes the module first.
    run_both: Callable[[Probe, Any], tuple[object, object]]  # The kernel's result, and that of the module's own code.
    attribute: str = "forward"  # What `function` replaces.


def layer(
    kernel: str, fused: Forward, *, width: int | str = _ANY_WIDTH, called: Sequence[str] = (), num_inputs: int = 1
) -> Candidate:
    """A candidate for a module whose inputs are hidden states.

    Args:
        kernel: The kernel's name in the config.
        fused: Called as `fused(module, *inputs)`. It returns None for a call that the module's own code must handle.
        width: The inputs' last dimension, or the name of the weight that has it.
        called: The children that the kernel only calls. The check puts elementwise stubs in their place.
        num_inputs: How many tensors the module takes.
    """
    forward = partial(fused_or_original, fused)
    return Candidate(kernel, forward, partial(_run_both, forward, width, called, num_inputs))


def fused_or_original(fused: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    output = None if kwargs else fused(module, *args)
    return type(module).forward(module, *args, **kwargs) if output is None else output


def why_rejected(candidate: Candidate, module: nn.Module, probe: Probe) -> str | None:
    """None if the candidate matches the code that the module is running, which its source file may not show."""
    try:
        with probe.running(), use_backend("reference"):
            fused, original = map(tensors_in, candidate.run_both(probe, module))
    except Exception as error:
        return f"it could not be checked ({type(error).__name__}: {error})"
    if len(fused) != len(original) or not all(map(probe.agree, fused, original)):
        return "its result differs from that of the module's own code"
    return None


def _run_both(
    forward: Forward, width: int | str, called: Sequence[str], num_inputs: int, probe: Probe, module: nn.Module
) -> tuple[object, object]:
    copy = probe.copy(module, training=False)[module]
    for name in called:
        setattr(copy, name, _Elementwise(probe.random((2,), name)))
    shape = (3, getattr(copy, width).shape[-1] if isinstance(width, str) else width)
    scales = torch.tensor([[1e-3], [1.0], [4.0]])  # The small row shows a wrong epsilon.
    inputs = [probe.random(shape, str(index)) * scales for index in range(num_inputs)]
    return forward(copy, *map(Tensor.clone, inputs)), copy(*inputs)


class _Elementwise(nn.Module):
    def __init__(self, coefficients: Tensor) -> None:
        super().__init__()
        self.coefficients = coefficients

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + self.coefficients[0].abs()) + self.coefficients[1]
