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


def tensor_cuts(model: Model, options: TensorParallel, degree: int) -> dict[nn.Parameter, Cut]:
    """The parameters that are sharded. Raises what `initialize` would, if the model cannot be split so."""
    if degree == 1:
        return {}
    if model.config is None:  # A count says nothing of heads, so every matrix of a layer is taken to divide.
        return dict.fromkeys(model.module.get_submodule("layers").parameters(), Cut(degree))
    plan = plan_model(model.module, options, degree, torch.device("cpu"))
    cuts: dict[nn.Parameter, Cut] = {}
    for split in plan.split:
        for name, layer in split.pair.columns.items():
            cuts |= dict.fromkeys(
                layer.parameters(), Cut(degree // split.copies.get(name, 1), split.shards_activations)
            )
        for layer in split.pair.rows.values():
            cuts[layer.get_parameter("weight")] = Cut(degree, split.shards_activations)
    for layer in filter(None, (plan.vocabulary.embedding, plan.vocabulary.head)):
        cuts |= dict.fromkeys(layer.parameters(), Cut(degree))
    return cuts
