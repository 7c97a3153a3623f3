"""The form for a model whose layers cannot be split: each stack of layers runs on the full sequence, on every rank.

A stack returns this rank's part of its output, so the head and the loss see what they would in a split model. Each
rank's backward then gives the gradient of its own tokens' loss, and ZeRO sums these as usual.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import tree_map_only
from dsbackend.distributed.group import Group
from dsbackend.errors import UsageError
from dsbackend.parallel.collectives import all_gather, gather_for_own_use
from dsbackend.parallel.sequence.full_attention import FullSequence
from dsbackend.patching.forwards import Forward
from dsbackend.patching.transformers import is_pretrained_model

TOKEN_INPUTS = ("input_ids", "inputs_embeds")


def stacks_of(model: nn.Module) -> list[nn.Module]:
    """The innermost transformers models, such as an encoder and a decoder."""
    return [each for each in model.modules() if list(filter(is_pretrained_model, each.modules())) == [each]]


def run_on_full_sequence(stack: nn.Module, forward: Forward, inputs: dict[str, Any], group: Group) -> Any:
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        raise UsageError(
            f"Under sequence parallelism the `attention_mask` of {type(stack).__name__} must be this rank's part of a "
            "(batch, sequence) padding mask."
        )
    sequence = None if positions is None or mask is None else FullSequence.gather(positions, mask != 0, group)
    if sequence and sequence.has_separate_samples:
        return forward(**inputs)
    full = {name: _gathered(name, value, group) for name, value in inputs.items()}
    tokens = next(full[name] for name in TOKEN_INPUTS if full.get(name) is not None)
    return own_part(forward(**full), tokens.shape[:2], group.rank, group.size)


def with_decoder_inputs(model: Any, forward: Forward, inputs: dict[str, Any], group: Group) -> Any:
    """An encoder-decoder would shift each rank's labels by themselves, and so begin the text anew on each."""
    if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
        if inputs.get("labels") is None or not hasattr(model, "prepare_decoder_input_ids_from_labels"):
            raise UsageError(
                f"Under sequence parallelism this {type(model).__name__} needs `decoder_input_ids`. Put them in each "
                "batch, before it is split."
            )
        ids = model.prepare_decoder_input_ids_from_labels(labels=all_gather(inputs["labels"], 1, group))
        inputs["decoder_input_ids"] = ids.chunk(group.size, 1)[group.rank].contiguous()
    return forward(**inputs)


def own_part(output: Any, shape: torch.Size, rank: int, num_ranks: int) -> Any:
    """Cut whatever in a stack's output has a row for each token. `shape` is (batch, sequence)."""

    def cut(tensor: Tensor) -> Tensor:
        if tensor.dim() == 2 and len(tensor) == shape.numel():  # A router's logits.
            return cut(tensor.unflatten(0, shape)).flatten(0, 1)
        is_hidden = tensor.dim() == 3 and tensor.shape[:2] == shape
        return tensor.chunk(num_ranks, 1)[rank].contiguous() if is_hidden else tensor

    return tree_map_only(Tensor, cut, output)


def _gathered(name: str, value: Any, group: Group) -> Any:
    if not isinstance(value, Tensor) or value.dim() < 2:
        return value
    dim = -1 if name == "position_ids" else 1
    return gather_for_own_use(value, dim, group) if value.requires_grad else all_gather(value, dim, group)
