"""What a transformers model needs for sequence parallelism, besides the attention function that users register."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dsbackend._torch_private import compiler_disabled
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError, UsageError
from dsbackend.log import logger
from dsbackend.parallel.sequence.checking import Form, check_sequence_split
from dsbackend.parallel.sequence.full_attention import FullSequence, unread_mask
from dsbackend.parallel.sequence.gathered import TOKEN_INPUTS, run_on_full_sequence, with_decoder_inputs
from dsbackend.parallel.sequence.hugging_face import FULL_SEQUENCE, UlyssesSPAttentionHF, core_function
from dsbackend.parallel.sequence.layer import DistributedAttention
from dsbackend.parallel.sequence.ring import choose_ring_size
from dsbackend.parallel.sequence.router_loss import has_router_loss, patch_router_losses, run_with_router_loss
from dsbackend.parallel.traceable import make_traceable
from dsbackend.patching.classes import full_name
from dsbackend.patching.forwards import Forward, undo_patches, wrap_forward
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.patching.transformers import (
    IS_SPLIT,
    attention_functions,
    attention_implementation,
    head_counts,
    is_pretrained_model,
    scales_rotary_by_length,
)

# With these inputs alone, a model makes the kind of mask that the check at start-up has seen.
_TEXT_INPUTS = {*TOKEN_INPUTS, "attention_mask", "position_ids", "cache_position"}
_LOSS_INPUTS = {"labels", "shift_labels", "num_items_in_batch"}


class SequencePlan(NamedTuple):
    outermost: Any  # The transformers model, or None if only an earlier engine's changes are to be undone.
    text_models: list[nn.Module]
    rotary_embeddings: list[nn.Module]  # Those whose frequencies depend on the sequence's length.
    form: Form
    ring_size: int | None
    sums_over_sequence: bool = False


class SequenceParallel(Transform[SequencePlan]):
    name = "sequence parallelism"

    def plan(self, model: nn.Module, job: JobDescription) -> SequencePlan | None:
        degree, ring_size = job.dims.size("sp"), job.config.dsbackend.ring_size
        models = _models_to_split(model, job) if degree > 1 else []
        if not models:
            # A reference model gets a copy of the config and no mpu, and is split by the registered function.
            ulysses = [found for each in filter(is_pretrained_model, model.modules()) if (found := _ulysses_of(each))]
            if any(found.is_for_every_model for found in ulysses):
                return None
            if ring_size not in (None, 1):
                advice = "It needs a transformers model and a sequence-parallel degree above 1. Leave it out."
                raise job.config.error("dsbackend.ring_size", ring_size, advice)
            was_split = any(IS_SPLIT in vars(each) for each in model.modules())
            return SequencePlan(None, [], [], Form({}), None) if was_split else None
        outermost, text = models[0], models[0].config.get_text_config()
        form = check_sequence_split(outermost, degree, job.device)
        if form.gathering:
            if ring_size not in (None, 1):
                advice = f"No ring can split this {type(outermost).__name__}, because {form.reason}. Leave it out."
                raise job.config.error("dsbackend.ring_size", ring_size, advice)
            return SequencePlan(outermost, [], [], form, None, job.sums_over_sequence)
        choose_ring_size(degree, *_heads_of_a_rank(text, job.dims.size("tp")), ring_size)
        takers = {each for each in models if _takes_text_positions(each, text.model_type)}
        innermost = [each for each in models if takers.intersection(each.modules()) == {each}]
        rotary = [module for each in innermost for module in each.modules() if scales_rotary_by_length(module)]
        return SequencePlan(outermost, innermost, rotary, form, ring_size, job.sums_over_sequence)

    def apply(self, model: nn.Module, plan: SequencePlan, mesh: Mesh, optimizer: Optimizer | None) -> None:
        outermost, form = plan.outermost, plan.form
        undo_patches(model, self.name)  # Those of an earlier engine.
        for module in model.modules():
            vars(module).pop(IS_SPLIT, None)
        if outermost is None:
            return
        attention = _ulysses_of(outermost)
        if attention is None or not attention.is_for_every_model:
            model_type = outermost.config.get_text_config().model_type
            attention = UlyssesSPAttentionHF(_attention_name(outermost), mesh["sp"], model_type)
            attention.is_for_every_model = False
            attention.install()
        attention.group = make_traceable(mesh["sp"])
        attention.ring_size = plan.ring_size
        attention.is_model_gathered = bool(form.gathering)
        for module in outermost.modules():
            vars(module)[IS_SPLIT] = not form.gathering
        for text_model in plan.text_models:
            wrap_forward(
                text_model, self.name, partial(_with_full_sequence, text_model, form.needs_keyword, form.needs_mask)
            )
        for rotary in plan.rotary_embeddings:
            wrap_forward(rotary, self.name, partial(_with_full_length, plan.text_models[0]))
        for module, attributes in form.masks.items():
            vars(module).update(attributes)
        for stack in form.gathering:
            wrap_forward(stack, self.name, partial(_with_group, run_on_full_sequence, stack))
        if form.gathering and outermost.config.is_encoder_decoder:
            wrap_forward(outermost, self.name, partial(_with_group, with_decoder_inputs, outermost))
        if has_router_loss(outermost):
            patch_router_losses()
            run = partial(run_with_router_loss, plan.sums_over_sequence)
            wrap_forward(outermost, self.name, partial(_with_group, run, outermost))
        if form.gathering and mesh.world.rank == 0:
            logger.warning(
                f"Sequence parallelism saves no memory or time in the layers of this {type(outermost).__name__}, "
                f"because {form.reason}. Each rank runs them on the full sequence, and only the head on its own part."
            )


def _attention_name(model: Any) -> str:
    return attention_implementation(model.config.get_text_config()) or "eager"


def _ulysses_of(model: nn.Module) -> UlyssesSPAttentionHF | None:
    function = attention_functions().get(_attention_name(model))
    return function if isinstance(function, UlyssesSPAttentionHF) else None


def _models_to_split(model: nn.Module, job: JobDescription) -> list[Any]:
    """The transformers models within `model`, outermost first, unless the program splits attention by itself."""
    pretrained = list(filter(is_pretrained_model, model.modules()))
    for each in pretrained:
        _check_uses_registered_attention(each)
    if registered := [each for each in pretrained if (found := _ulysses_of(each)) and found.is_for_every_model]:
        return registered
    if job.config.sequence_parallel_size == 1 or any(
        isinstance(each, DistributedAttention) for each in model.modules()
    ):
        return []
    is_stock = ("transformers.", "dsbackend.")
    return [each for each in pretrained if full_name(core_function(_attention_name(each))).startswith(is_stock)]


def _heads_of_a_rank(text: Any, tensor_size: int) -> tuple[int, int]:
    heads, key_heads = head_counts(text)
    return (heads, key_heads) if heads % tensor_size else (heads // tensor_size, max(key_heads // tensor_size, 1))


def _check_uses_registered_attention(model: Any) -> None:
    """A registration that was given only the model's name could not see which attention the model would use."""
    for name, function in attention_functions().items():
        is_for_it = isinstance(function, UlyssesSPAttentionHF) and function.model_type == model.config.model_type
        if is_for_it and function.is_for_every_model and not _ulysses_of(model):
            raise ConfigError(
                f"Sequence parallelism was registered for {name!r} attention, but this {type(model).__name__} uses "
                f"{_attention_name(model)!r}. Load it with attn_implementation={name!r}, or register the other."
            )


def _takes_text_positions(model: Any, text_type: str) -> bool:
    return model.config.model_type == text_type and "position_ids" in inspect.signature(type(model).forward).parameters


def _by_name(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(model.forward).parameters) if args else []
    return dict(zip(names, args, strict=False)) | kwargs


def _with_group(run: Forward, model: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    ulysses = _ulysses_of(model)
    if ulysses is None or not ulysses.is_active(model):
        return inner(*args, **kwargs)
    return run(model, inner, _by_name(model, args, kwargs), ulysses.group)


def _with_full_sequence(
    model: nn.Module, needs_keyword: bool, needs_mask: bool, inner: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    args, kwargs = _attach_full_sequence(model, needs_keyword, needs_mask, args, kwargs)
    return inner(*args, **kwargs)


@compiler_disabled
def _attach_full_sequence(
    model: nn.Module, needs_keyword: bool, needs_mask: bool, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Gather the positions and the padding once a forward.

    They travel on `position_ids`, which every layer receives, also when activation checkpointing runs it again.
    """
    ulysses = _ulysses_of(model)
    if ulysses is None or not ulysses.is_active(model):
        return args, kwargs
    kwargs = _by_name(model, args, kwargs)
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
    sequence = FullSequence.gather(positions, None if mask is None else mask != 0, ulysses.group)
    sequence.is_text_only = {name for name in kwargs if torch.is_tensor(kwargs[name])} <= _TEXT_INPUTS | _LOSS_INPUTS
    if sequence.is_text_only and not (needs_mask or sequence.has_separate_samples):
        tokens = next(kwargs[name] for name in (*TOKEN_INPUTS, "position_ids") if kwargs.get(name) is not None)
        kwargs["attention_mask"] = unread_mask(len(tokens), positions.shape[-1], positions.device)
        sequence.is_mask_checked = True
    kwargs["position_ids"] = own = positions.view_as(positions)  # The caller may use its tensor with another mask.
    vars(own)[FULL_SEQUENCE] = sequence
    return (), (kwargs | {FULL_SEQUENCE: sequence} if needs_keyword else kwargs)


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
