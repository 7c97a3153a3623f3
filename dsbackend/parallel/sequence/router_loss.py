"""A mixture of experts' load-balancing loss, over the full sequence.

It multiplies two means over the tokens, so no sum of the ranks' own losses gives it. The ranks add up the terms of
those means instead, which are two numbers for each expert.
"""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsbackend._torch_private import compiler_disabled
from dsbackend.distributed.group import Group
from dsbackend.errors import UnsupportedError
from dsbackend.parallel import collectives
from dsbackend.patching.forwards import Forward
from dsbackend.patching.functions import wrap_function

_FUNCTION = "load_balancing_loss_func"  # Each family of transformers has a copy.


class _Call(NamedTuple):
    group: Group
    positions: Tensor | None
    share: float  # Of the loss, for each rank.


_running: ContextVar[_Call | None] = ContextVar("split_model_call", default=None)


def has_router_loss(model: Any) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits") or any(
        hasattr(sys.modules.get(kind.__module__), _FUNCTION) for kind in type(model).__mro__
    )


def patch_router_losses() -> None:
    """TRL and Liger replace a model's forward, and take the function from Mixtral's module by name."""
    import_module("transformers.models.mixtral.modeling_mixtral")
    for name, module in list(sys.modules.items()):
        if _FUNCTION in getattr(module, "__dict__", ()):
            wrap_function(f"{name}:{_FUNCTION}", _over_full_sequence)


def run_with_router_loss(
    sums_over_sequence: bool, _model: Any, forward: Forward, inputs: dict[str, Any], group: Group
) -> Any:
    """A rank's loss is usually a mean, and has all of the router's. If the losses are to be added, it has a share."""
    is_share = sums_over_sequence and inputs.get("num_items_in_batch") is not None
    token = _running.set(_Call(group, inputs.get("position_ids"), 1 / group.size if is_share else 1))
    try:
        return forward(**inputs)
    finally:
        _running.reset(token)


@compiler_disabled
def _over_full_sequence(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (call := _running.get()) is None:
        return function(*args, **kwargs)
    if not _is_the_usual_loss(function):
        raise UnsupportedError(
            f"Sequence parallelism cannot compute the router's loss of {function.__module__} over the full sequence. "
            "Set output_router_logits to False, or train without sequence parallelism."
        )
    logits, top_k, mask = _arguments(*args, **kwargs)
    if not (isinstance(logits, tuple) and logits):
        return function(*args, **kwargs)
    own = _sums_by_expert(logits, top_k, mask)
    total = collectives.copy_to(collectives.sum_over(own, call.group), call.group)
    if mask is not None and call.positions is not None:
        # The ranks may have separate samples. This is the test of `FullSequence`, with no wait for the device.
        firsts = collectives.all_gather(call.positions[..., :1], -1, call.group)
        total = torch.where((firsts == firsts[..., :1]).all(), own, total)
    return _loss_of(total, top_k) * call.share


def _arguments(
    gate_logits: Any, num_experts: int | None = None, top_k: int = 2, attention_mask: Tensor | None = None
) -> tuple[Any, int, Tensor | None]:
    return gate_logits, top_k, attention_mask


def _sums_by_expert(logits: Sequence[Tensor], top_k: int, mask: Tensor | None) -> Tensor:
    """How often each expert was chosen, and its summed probability, over all layers' real tokens."""
    first = logits[0]
    is_real = first.new_ones(len(first), 1, dtype=torch.float32) if mask is None else mask.reshape(-1, 1).float()
    choices = is_real.new_zeros(first.shape[-1])
    probabilities = torch.zeros_like(choices)
    for of_layer in logits:
        weights = of_layer.softmax(-1)
        choices.scatter_add_(0, weights.topk(top_k).indices.flatten(), is_real.expand(-1, top_k).flatten())
        probabilities = probabilities + (weights.float() * is_real).sum(0)
    return torch.stack([choices, probabilities])


def _loss_of(sums: Tensor, top_k: int) -> Tensor:
    choices, probabilities = sums
    num_tokens = choices.detach().sum() / top_k
    return len(choices) * (choices / num_tokens * (probabilities / num_tokens)).sum()


@cache
def _is_the_usual_loss(function: Callable[..., Any]) -> bool:
    logits = tuple(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32))
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")
    try:
        return bool(torch.isclose(function(logits, 4, 2, mask), _loss_of(_sums_by_expert(logits, 2, mask), 2)))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
