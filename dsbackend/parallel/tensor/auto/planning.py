"""Deciding how a pair is cut. It reads only shapes, and changes nothing.

Activations stay sharded between the columns and the row only where the modules between them are understood and the pair
passes the check in `checking.py`. Anywhere else the columns gather their outputs, and the row takes its shard.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from dsbackend._torch_private import own_parameters
from dsbackend.errors import ConfigError
from dsbackend.parallel.tensor.auto.pairs import FUSED_NAMES, Pair, linear_of, linear_within
from dsbackend.patching.transformers import head_size_of, is_conv1d, shard_head_counts
from dsbackend.sharding.dims import divisors
from dsbackend.zero.attributes import full_numel, full_shape

_QUERY_NAMES = ("q_proj", "wq", "self.query", "query_key_value", "qkv_proj", "c_attn")
# The only attention classes whose fused weight is known to hold all queries, then all keys, then all values.
_STACKED_QKV = ("Phi3Attention", "Phi4MultimodalAttention", "GPT2Attention")


@dataclass(eq=False)
class PairPlan:
    pair: Pair
    shards_activations: bool = False
    head_size: int | None = None
    sections: dict[str, list[int]] = field(default_factory=dict)  # Of the fused columns.
    copies: dict[str, int] = field(default_factory=dict)  # How many ranks hold each key or value head, if several.
    summed: list[nn.Module] = field(default_factory=list)  # Between the layers, and shared by all heads.
    shares_inputs: bool = True  # False if one column's input is changed in place and then given to another.
    same_input: set[str] = field(default_factory=set)  # The columns that read the tensor that the first one does.
    reads_module_input: bool = False  # Whether that tensor is the one that the pair's module is called with.
    why_demoted: str | None = None  # If it gathers because it failed its check.

    def gather_activations(self, reason: str) -> None:
        self.shards_activations, self.head_size, self.why_demoted = False, None, reason
        self.sections, self.copies, self.summed = {}, {}, []


def has_dropout(module: nn.Module) -> bool:
    settings = [(name, value) for inner in module.modules() for name, value in vars(inner).items()]
    rates = [value for name, value in settings if "drop" in name and isinstance(value, float)]
    return any(rates) or any(isinstance(inner, nn.Dropout) and inner.p for inner in module.modules())


def widths(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of inputs and outputs."""
    linear = linear_of(layer)
    first, second = full_shape(own_parameters(linear)["weight"])
    return (first, second) if is_conv1d(linear) else (second, first)


def plan_pair(pair: Pair, degree: int) -> PairPlan | None:
    """None if the pair stays replicated: its layers are quantized, of an unknown kind, or too narrow."""
    if not all(map(linear_within, (pair.columns | pair.rows).values())):
        return None
    outputs = {name: widths(layer)[1] for name, layer in pair.columns.items()}
    inputs = [widths(layer)[0] for layer in pair.rows.values()]
    if min([*outputs.values(), *inputs]) < degree:
        return None

    gathering = PairPlan(pair)
    parent = pair.parent
    head_size = head_size_of(parent)
    has_query = any(name in _QUERY_NAMES for name in outputs)
    is_attention = (
        has_query or len(outputs) > 2 or re.search("attention|attn", type(parent).__name__.lower()) is not None
    )
    plan = PairPlan(pair, True, head_size if is_attention else None)
    if len(inputs) != 1 or (is_attention and not head_size):
        return gathering
    if fused := next((name for name in outputs if name in FUSED_NAMES), None):
        if len(outputs) > 1 or not (sections := _sections(fused, outputs[fused], inputs[0], parent)):
            return gathering
        plan.sections[fused] = sections
    elif pair.needs_full_activations or (not is_attention and set(outputs.values()) != set(inputs)):
        return gathering
    if (summed := _summed_modules(plan, {*outputs.values(), *inputs}, is_attention)) is None:
        return gathering
    plan.summed = summed
    if plan.head_size:
        parts = {name: plan.sections.get(name, [width]) for name, width in outputs.items()}
        if any(width % plan.head_size for sections in (inputs, *parts.values()) for width in sections):
            return gathering
        plan.copies = _share_heads(pair.name, inputs[0] // plan.head_size, parts, plan.head_size, degree)
    return plan


def make_head_counts_local(plan: PairPlan, attention: nn.Module, degree: int) -> None:
    """Attention modules reshape by their own attributes, which must describe one rank's heads once they are sharded."""
    if not plan.head_size:
        return
    width = widths(next(iter(plan.pair.rows.values())))[0]
    narrowest = min(min(plan.sections.get(name, [widths(layer)[1]])) for name, layer in plan.pair.columns.items())
    counts = (width // plan.head_size, min(narrowest, width) // plan.head_size)
    shard_head_counts(attention, *counts, plan.head_size, degree)
    if "qkv_proj" in plan.sections:  # Phi-3 finds the keys in its fused output by the config's count.
        attention.config = copy.copy(attention.config)
        shard_head_counts(attention.config, *counts, plan.head_size, degree)


def _sections(name: str, width: int, row_width: int, parent: nn.Module) -> list[int] | None:
    if name == "gate_up_proj":
        return [row_width, row_width] if width == 2 * row_width else None
    if type(parent).__name__ not in _STACKED_QKV or getattr(parent, "is_cross_attention", False):
        return None
    return [row_width, (width - row_width) // 2, (width - row_width) // 2]


def _summed_modules(plan: PairPlan, split_widths: set[int], is_attention: bool) -> list[nn.Module] | None:
    """The other modules whose parameters act on each head alike. None if any might need the full activations."""
    summed = []
    for module in _modules_between(plan.pair, is_attention):
        sizes = {full_numel(param) for param in module.parameters()}
        is_norm = module is not plan.pair.parent and "Norm" in type(module).__name__
        if module in plan.pair.summed or (is_norm and sizes == {plan.head_size} and not sizes & split_widths):
            summed.append(module)
        elif is_attention or not is_norm or not sizes or sizes & split_widths:
            return None
    return summed


def _modules_between(pair: Pair, is_attention: bool) -> Iterator[nn.Module]:
    parent = pair.parent
    layers = set((pair.columns | pair.rows).values())
    if next(parent.parameters(recurse=False), None) is not None:
        yield parent
    for child in parent.children():
        # An MLP's layers may sit in a decoder layer, beside blocks that have nothing to do with them.
        has_weights = next(child.parameters(recurse=is_attention), None) is not None
        if child not in layers and (has_weights or "Norm" in type(child).__name__):
            yield child


def _share_heads(name: str, heads: int, parts: dict[str, list[int]], head_size: int, degree: int) -> dict[str, int]:
    """Check that every rank gets whole heads. Returns the columns that have fewer heads than there are ranks."""
    counts = {column: [width // head_size for width in sections] for column, sections in parts.items()}

    def fits(size: int) -> bool:
        # A fused weight's sections have one set of holders, so its heads cannot be copied.
        return all(
            count % size == 0 or (size % count == 0 and len(of_column) == 1)
            for of_column in counts.values()
            for count in of_column
        )

    if heads % degree or not fits(degree):
        fewest = min(map(min, counts.values()))
        also = f" and {fewest} key-value heads" if fewest < heads else ""
        raise ConfigError(
            f"tensor_parallel.autotp_size is {degree}, which does not divide the {heads} attention heads{also} of "
            f"{name or 'the model'}. Use one of {list(filter(fits, divisors(heads)))}."
        )
    return {column: degree // of_column[0] for column, of_column in counts.items() if of_column[0] < degree}
