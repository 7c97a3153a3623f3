"""`dsbackend.recompute`: a block saves its inputs, and runs again in backward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dsbackend._torch_private import own_buffers
from dsbackend.activation_checkpointing.rng import get_cuda_rng_tracker
from dsbackend.activation_checkpointing.stash import stashing
from dsbackend.blocks import caches
from dsbackend.blocks.selective import selective_contexts
from dsbackend.log import logger
from dsbackend.patching.forwards import Forward

# A buffer that a forward updates holds statistics or counts. Larger ones are masks, tables and quantized weights.
_MAX_STATISTICS_NUMEL = 2**16


def with_inputs_on_host(inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with stashing((*args, *kwargs.values()), group=None, on_host=True):
        return inner(*args, **kwargs)


def recomputed(block: nn.Module, is_selective: bool, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return inner(*args, **kwargs)
    options: dict[str, Any] = {"context_fn": selective_contexts} if is_selective else {}
    if torch.compiler.is_compiling():
        return checkpoint(lambda: inner(*args, **kwargs), use_reentrant=False, **options)
    values = (*args, *kwargs.values())
    if fixed := [value for value in values if caches.is_cache(value) and not caches.can_snapshot(value)]:
        _warn_of_cache(type(fixed[0]).__name__)
        return inner(*args, **kwargs)
    # Tensors go by position, because the checkpoint saves only those through autograd, where they can be offloaded.
    return checkpoint(_Call(block, inner, list(kwargs)), *values, use_reentrant=False, **options)


class _Call:
    """One call of a block. A recomputation finds the state that the first run found, and leaves no trace in it."""

    def __init__(self, block: nn.Module, inner: Forward, keywords: list[str]) -> None:
        self._inner = inner
        self._keywords = keywords
        self._caches: dict[int, Any] | None = None  # By position.
        self._buffers = [
            (own_buffers(module), name, buffer.detach().clone())
            for module in block.modules()
            for name, buffer in own_buffers(module).items()
            if buffer is not None and buffer.numel() <= _MAX_STATISTICS_NUMEL and not buffer.requires_grad
        ]
        self._generator_states = get_cuda_rng_tracker().get_states()

    def __call__(self, *values: Any) -> Any:
        if self._caches is None:
            self._caches = {at: caches.snapshot(value) for at, value in enumerate(values) if caches.is_cache(value)}
            return self._run(values)
        earlier = caches.snapshot(self._caches)
        with get_cuda_rng_tracker().replaying(self._generator_states), _buffers_replaced(self._buffers):
            return self._run([earlier.get(position, value) for position, value in enumerate(values)])

    def _run(self, values: Sequence[Any]) -> Any:
        split = len(values) - len(self._keywords)
        return self._inner(*values[:split], **dict(zip(self._keywords, values[split:], strict=True)))


@contextmanager
def _buffers_replaced(replacements: Sequence[tuple[dict[str, Any], str, Tensor]]) -> Iterator[None]:
    current = [(table, name, table[name]) for table, name, _ in replacements]
    for table, name, buffer in replacements:
        table[name] = buffer.clone()
    try:
        yield
    finally:
        for table, name, buffer in current:
            table[name] = buffer


@cache
def _warn_of_cache(kind: str) -> None:
    logger.warning(
        f"Blocks that are given this {kind} keep their activations, because they overwrite its contents and so cannot "
        "run twice. Call the model without use_cache=True to have them recomputed."
    )
