"""A rough count of a transformer's activations, from the shapes of its weights."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from dsbackend.plan.models import Model
from dsbackend.plan.parallelism import Degrees, is_expert, is_layer
from dsbackend.plan.tensor_parallel import Cut
from dsbackend.zero.units import Block

# Autograd keeps about the inputs and outputs of every matrix; norms and activation functions add a quarter to that.
_OVERHEAD = 1.25
_LOSS_BYTES = 8  # The logits in fp32, and their log-softmax.


class Batch(NamedTuple):
    tokens: int = 0  # In one micro-batch, before sequence parallelism cuts it.
    is_checkpointed: bool = False
    in_flight: float = 1  # The micro-batches whose activations a rank holds at once.


def micro_batches_in_flight(schedule: str, num_stages: int, accumulation_steps: int) -> float:
    """On the first stage of a pipeline, which holds the most."""
    if num_stages == 1:
        return 1
    if schedule == "gpipe":
        return max(accumulation_steps, num_stages)
    return num_stages + (num_stages - 1) / 2 if schedule == "interleaved" else num_stages


def activation_bytes(
    model: Model, blocks: list[Block], batch: Batch, degrees: Degrees, itemsize: int, cuts: Mapping[nn.Parameter, Cut]
) -> int:
    """At the peak, for attention that does not store its matrix. `blocks` are this rank's."""
    layers = [block.module for block in blocks if block.module and is_layer(block)]
    stream = model.hidden_size * itemsize / max((cut.sequence_parts for cut in cuts.values()), default=1)
    kept = [_layer_width(layer, model, cuts) * itemsize * _OVERHEAD for layer in layers]
    in_flight = batch.in_flight
    in_layers = (
        in_flight * len(kept) * stream + max(kept, default=0) if batch.is_checkpointed else in_flight * sum(kept)
    )
    per_token = in_layers + model.vocabulary * (itemsize + _LOSS_BYTES)
    return int(per_token * batch.tokens / degrees.sequence)


def _layer_width(layer: nn.Module, model: Model, cuts: Mapping[nn.Parameter, Cut]) -> float:
    """The inputs and outputs of the matrices that one token passes through."""
    matrices = {name: param for name, param in layer.named_parameters() if param.dim() > 1}
    listed = [
        len(module) for name, module in layer.named_modules() if is_expert(name) and type(module) is nn.ModuleList
    ]
    width = 0.0
    for name, param in matrices.items():
        hidden, cut = sorted(param.shape[-2:], key=lambda size: size != model.hidden_size)
        if is_expert(name):  # Experts are one tensor of three dimensions, or a list of modules.
            width += (hidden + cut) * model.experts_per_token / (listed[0] if listed else 1)
        else:
            parts, splits_activations, sequence_parts = cuts.get(param, Cut())
            width += hidden / sequence_parts + (cut / parts if splits_activations else cut)
    return width
