"""What a transformers model needs for sequence parallelism, besides the attention function that users register."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError, UsageError
from dsbackend.parallel.sequence.checking import check_sequence_split
from dsbackend.parallel.sequence.full_attention import WINDOW, FullSequence
from dsbackend.parallel.sequence.hugging_face import FULL_SEQUENCE, UlyssesSPAttentionHF
from dsbackend.patching.forwards import Forward, undo_patches, wrap_forward
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.patching.transformers import (
    attention_functions,
    attention_implementation,
    is_pretrained_model,
    scales_rotary_by_length,
)


class SequencePlan(NamedTuple):
    text_models: list[nn.Module]
    rotary_embeddings: list[nn.Module]  # Those whose frequencies depend on the sequence's length.
    windows: dict[nn.Module, int]


class SequenceParallel(Transform[SequencePlan]):
    name = "sequence parallelism"

    def plan(self, model: nn.Module, job: JobDescription) -> SequencePlan | None:
        if job.dims.size("sp") == 1:
            return None
        pretrained = list(filter(is_pretrained_model, model.modules()))
        for each in pretrained:
            _check_uses_registered_attention(each)
        models = list(filter(_ulysses_of, pretrained))
        if not models:
            return None
        windows = check_sequence_split(models[0], job.device)
        takers = set(filter(_takes_text_positions, models))
        innermost = [each for each in models if takers.intersection(each.modules()) == {each}]
        rotary = [module for each in innermost for module in each.modules() if scales_rotary_by_length(module)]
        return SequencePlan(innermost, rotary, windows)

    def apply(self, model: nn.Module, plan: SequencePlan, mesh: Mesh, optimizer: Optimizer | None) -> None:
        undo_patches(model, self.name)  # Those of an earlier engine.
        for text_model in plan.text_models:
            wrap_forward(text_model, self.name, partial(_with_full_sequence, text_model))
        for rotary in plan.rotary_embeddings:
            wrap_forward(rotary, self.name, partial(_with_full_length, plan.text_models[0]))
        for attention, window in plan.windows.items():
            vars(attention)[WINDOW] = window


def _ulysses_of(model: nn.Module) -> UlyssesSPAttentionHF | None:
    function = attention_functions().get(attention_implementation(model.config) or "")
    return function if isinstance(function, UlyssesSPAttentionHF) else None


def _check_uses_registered_attention(model: Any) -> None:
    """A registration that was given only the model's name could not see which attention the model would use."""
    for name, function in attention_functions().items():
        is_for_it = isinstance(function, UlyssesSPAttentionHF) and function.model_type == model.config.model_type
        if is_for_it and not _ulysses_of(model):
            raise ConfigError(
                f"Sequence parallelism was registered for {name!r} attention, but this {type(model).__name__} uses "
                f"{attention_implementation(model.config)!r}. Load it with attn_implementation={name!r}."
            )


def _takes_text_positions(model: Any) -> bool:
    ulysses = _ulysses_of(model)
    is_text_model = ulysses is not None and model.config.model_type == ulysses.model_type
    return is_text_model and "position_ids" in inspect.signature(type(model).forward).parameters


def _with_full_sequence(model: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _attach_full_sequence(model, args, kwargs)
    return inner(*args, **kwargs)


@torch.compiler.disable
def _attach_full_sequence(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gather the positions and the padding once a forward.

    They travel on `position_ids`, which every layer receives, also when activation checkpointing runs it again.
    """
    ulysses = _ulysses_of(model)
    if ulysses is None or not ulysses.is_active(model):
        return args, kwargs
    names = list(inspect.signature(model.forward).parameters) if args else []
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    if positions is None:
        raise UsageError(
            "Sequence parallelism needs `position_ids`, or each rank would count from 0. Put them in each batch, "
            "before it is split."
        )
    if isinstance(mask, dict):  # An outer model has made each layer's mask, from which attention reads the padding.
        return (), kwargs
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[1:] == positions.shape[-1:]):
        raise UsageError(
            "Under sequence parallelism `attention_mask` must be this rank's part of a (batch, sequence) padding mask. "
            "Mark packed documents by `position_ids` that start again, and pass no mask."
        )
    kwargs["position_ids"] = own = positions.view_as(positions)  # The caller may use its tensor with another mask.
    vars(own)[FULL_SEQUENCE] = FullSequence.gather(positions, None if mask is None else mask != 0, ulysses.group)
    return (), kwargs


def _with_full_length(
    model: nn.Module, inner: Forward, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """These embeddings take the length from the largest position, so they are given that of the full sequence too."""
    ulysses = _ulysses_of(model)
    if ulysses is None or not ulysses.is_active(model):
        return inner(x, position_ids, *args, **kwargs)
    sequence = getattr(position_ids, FULL_SEQUENCE, None) or FullSequence.gather(position_ids, None, ulysses.group)
    tables = inner(x, torch.cat([position_ids, sequence.positions.amax(-1, keepdim=True)], -1), *args, **kwargs)
    return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)
