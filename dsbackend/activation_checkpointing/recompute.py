"""Running a function now without saving its activations, and again in backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from dsbackend._torch_private import compiler_disabled
from dsbackend.activation_checkpointing.options import options
from dsbackend.activation_checkpointing.rng import get_cuda_rng_tracker
from dsbackend.activation_checkpointing.stash import stashing
from dsbackend.errors import UnsupportedError


@compiler_disabled
def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function without saving its activations, and call it again in backward.

    This is torch's reentrant checkpoint, unless no argument needs a gradient.

    Args:
        function: The function or module.
        *args: Passed to it.
        **kwargs: Passed to it.

    Returns:
        Its result. A list becomes a tuple, and a tuple of one element becomes that element.
    """
    # A reentrant checkpoint without such an input would silently leave the function's weights untrained.
    needs_grad = any(isinstance(value, Tensor) and value.requires_grad for value in (*args, *kwargs.values()))
    return _run(function, args, kwargs, is_reentrant=needs_grad)


@compiler_disabled
def non_reentrant_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Like `checkpoint`, but it also works with `torch.autograd.grad` and with tensors nested in containers.

    Args:
        function: The function or module.
        *args: Passed to it.
        **kwargs: Passed to it.

    Returns:
        Its result, as for `checkpoint`.
    """
    return _run(function, args, kwargs, is_reentrant=False)


class CheckpointFunction:
    """`checkpoint` under the calling convention of DeepSpeed's autograd function."""

    def __init_subclass__(cls) -> None:
        raise UnsupportedError("dsbackend's CheckpointFunction has no forward or backward to override.")

    @staticmethod
    def apply(run_function: Callable[..., Any], all_outputs: list[Any], *args: Any) -> Any:
        """Call `checkpoint(run_function, *args)`, and also add each of its results to `all_outputs`."""
        outputs = checkpoint(run_function, *args)
        all_outputs.extend(outputs if isinstance(outputs, tuple) else [outputs])
        return outputs


def _run(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], is_reentrant: bool) -> Any:
    call = _Call(function, list(kwargs))
    values = (*args, *kwargs.values())
    if torch.is_grad_enabled():
        with stashing(values, options.tensor_group if options.partition else None, options.on_host):
            outputs = torch.utils.checkpoint.checkpoint(call, *values, use_reentrant=is_reentrant)
    else:
        outputs = call(*values)
    return outputs[0] if type(outputs) is tuple and len(outputs) == 1 else outputs


class _Call:
    """The function, with positional arguments only. A recomputation sees the RNG tracker as the first run did."""

    def __init__(self, function: Callable[..., Any], keywords: list[str]) -> None:
        self._function = function
        self._keywords = keywords
        self._first_states: dict[str, Tensor] | None = None

    def __call__(self, *values: Any) -> Any:
        tracker = get_cuda_rng_tracker()
        if self._first_states is None:
            self._first_states = tracker.get_states()
            return self._invoke(values)
        with tracker.replaying(self._first_states):
            return self._invoke(values)

    def _invoke(self, values: Sequence[Any]) -> Any:
        split = len(values) - len(self._keywords)
        outputs = self._function(*values[:split], **dict(zip(self._keywords, values[split:], strict=True)))
        return tuple(outputs) if isinstance(outputs, list) else outputs  # Autograd does not look into a list.
