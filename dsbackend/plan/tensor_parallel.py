"""What tensor parallelism divides, by the engine's own plan for the model."""

from dataclasses import dataclass, field

import torch
from torch import nn

from dsbackend.config import Config
from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.errors import UnsupportedError
from dsbackend.parallel.tensor.auto.pairs import linear_of
from dsbackend.parallel.tensor.auto.planning import PairPlan, widths
from dsbackend.parallel.tensor.auto.splitting import plan_model
from dsbackend.parallel.tensor.auto.vocabulary import owners_of, plan_vocabulary
from dsbackend.patching.peft import adapters_of
from dsbackend.plan.models import Model


@dataclass
class Cuts:
    """Into how many parts things are divided. What is not listed is replicated."""

    outputs: dict[nn.Parameter, int] = field(default_factory=dict)  # The weights that are cut along their outputs.
    inputs: dict[nn.Parameter, int] = field(default_factory=dict)  # Those that are cut along their inputs.
    activations: dict[nn.Module, int] = field(default_factory=dict)  # The work and tensors of a module's own code.
    on_sequence: set[nn.Module] = field(default_factory=set)  # The blocks whose inputs are shards of the sequence.
    # By module, the elements of a token that its forward and backward each all-reduce, and that they all-gather.
    reduced: dict[nn.Module, int] = field(default_factory=dict)
    gathered: dict[nn.Module, int] = field(default_factory=dict)
    shards_logits: bool = False

    def parts(self, param: nn.Parameter) -> int:
        return self.outputs.get(param) or self.inputs.get(param, 1)


def tensor_cuts(model: Model, config: Config, degree: int) -> Cuts:
    """Raises what `initialize` would, if the model cannot be split so."""
    cuts = Cuts()
    if degree == 1:
        return cuts
    shards_sequence = config.dsbackend.autotp_shards_sequence
    if model.is_made_up or model.has_parallel_layers:
        return _even_cuts(model, degree, shards_sequence)
    plan = plan_model(model.module, config.tensor_parallel, degree, torch.device("cpu"), shards_sequence)
    for block in plan.blocks:
        if block.shards_sequence:
            cuts.on_sequence.add(block.block)
            on_shards = [block.block, *(inner for child in block.by_token for inner in child.modules())]
            cuts.activations |= dict.fromkeys(on_shards, degree)
    for split in plan.split:
        _cut_pair(cuts, split, degree)
    for layer in filter(None, (plan.vocabulary.embedding, plan.vocabulary.head)):
        cuts.outputs |= dict.fromkeys(layer.parameters(), degree)
        cuts.reduced[layer] = model.hidden_size // 2  # The embedding's forward, and the head's backward.
    cuts.shards_logits = plan.vocabulary.head is not None and not plan.vocabulary.gathers_logits
    if plan.vocabulary.head is not None and plan.vocabulary.gathers_logits:
        cuts.gathered[plan.vocabulary.head] = model.vocabulary // 2
    return cuts


def _even_cuts(model: Model, degree: int, shards_sequence: bool) -> Cuts:
    """Every matrix of a block divides, as with Megatron's layers."""
    cuts = Cuts(on_sequence=set(model.blocks if shards_sequence else ()), shards_logits=model.has_parallel_layers)
    for block in model.blocks:
        cuts.activations |= dict.fromkeys(block.modules(), degree)
        cuts.reduced[block] = 2 * model.hidden_size
        for param in block.parameters():
            is_row = param.dim() == 2 and param.shape[1] > param.shape[0]
            (cuts.inputs if is_row else cuts.outputs)[param] = degree
    for layer in model.module.modules() if model.has_parallel_layers else ():
        if layer is model.head or isinstance(layer, nn.Embedding):
            cuts.outputs |= dict.fromkeys(layer.parameters(), degree)
    return cuts


def can_shard_logits(model: Model) -> bool:
    """Whether the engine takes `vocab_parallel_lm_head`."""
    owners = owners_of(model.module)
    try:
        plan_vocabulary(model.module, {}, TensorParallel(vocab_parallel_lm_head=True), owners, degree=2)
    except UnsupportedError:
        return False
    return True


def _cut_pair(cuts: Cuts, split: PairPlan, degree: int) -> None:
    pair = split.pair
    if split.shards_activations:
        cuts.activations |= dict.fromkeys(pair.module.modules(), degree)
    for name, layer in pair.columns.items():
        for linear in (linear_of(layer), *adapters_of(layer).lora_b):
            cuts.outputs |= dict.fromkeys(linear.parameters(), degree // split.copies.get(name, 1))
    for layer in pair.rows.values():
        for linear in (linear_of(layer), *adapters_of(layer).lora_a):
            cuts.inputs[linear.get_parameter("weight")] = degree
        cuts.reduced[layer] = widths(layer)[1]
    if not split.shards_activations:  # Forward gathers the columns' outputs, and backward the row's input.
        cuts.gathered |= {layer: widths(layer)[1] // 2 for layer in pair.columns.values()}
        cuts.gathered |= {layer: widths(layer)[0] // 2 for layer in pair.rows.values()}
