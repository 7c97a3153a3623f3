"""Which weights tensor parallelism cuts, by the engine's own plan for the model."""

from typing import NamedTuple

import torch
from torch import nn

from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.parallel.tensor.auto.splitting import plan_model
from dsbackend.plan.models import Model


class Cut(NamedTuple):
    parts: int = 1
    splits_activations: bool = True  # Otherwise the ranks gather them around the layer.
    sequence_parts: int = 1  # Of the hidden states on the layer's other side.


def tensor_cuts(
    model: Model, options: TensorParallel, degree: int, shards_sequence: bool = True
) -> dict[nn.Parameter, Cut]:
    """The parameters that are sharded. Raises what `initialize` would, if the model cannot be split so."""
    if degree == 1:
        return {}
    if model.config is None:  # A count says nothing of heads, so every matrix of a layer is taken to divide.
        cut = Cut(degree, sequence_parts=degree if shards_sequence else 1)
        return dict.fromkeys(model.module.get_submodule("layers").parameters(), cut)
    plan = plan_model(model.module, options, degree, torch.device("cpu"), shards_sequence)
    cuts: dict[nn.Parameter, Cut] = {}
    on_shards = {pair for block in plan.blocks if block.shards_sequence for pair in block.pairs}
    for split in plan.split:
        cut = Cut(degree, split.shards_activations, degree if split in on_shards else 1)
        for name, layer in split.pair.columns.items():
            cuts |= dict.fromkeys(layer.parameters(), cut._replace(parts=degree // split.copies.get(name, 1)))
        for layer in split.pair.rows.values():
            cuts[layer.get_parameter("weight")] = cut
    for layer in filter(None, (plan.vocabulary.embedding, plan.vocabulary.head)):
        cuts |= dict.fromkeys(layer.parameters(), Cut(degree))
    return cuts
