"""Deciding how a region is cut. It reads only shapes, and changes nothing.

Activations stay split between the columns and the row only where all that lies between is understood. Anywhere else the
columns gather their outputs and the row picks its part, which is right whatever the code does.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

from torch import nn

from dsbackend.errors import ConfigError
from dsbackend.parallel.tensor.auto.regions import FUSED_NAMES, Region, is_transposed, linear_within
from dsbackend.sharding.dims import divisors
from dsbackend.zero.attributes import full_shape

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_QUERY_NAMES = ("q_proj", "wq", "self.query", "query_key_value", "qkv_proj", "c_attn")
# The only attention classes whose fused weight is known to hold all queries, then all keys, then all values.
_STACKED_QKV = ("Phi3Attention", "Phi4MultimodalAttention", "GPT2Attention")


@dataclass
class RegionPlan:
    region: Region
    stays_split: bool = False
    head_size: int | None = None
    sections: dict[str, list[int]] = field(default_factory=dict)  # Of the fused columns.
    copies: dict[str, int] = field(default_factory=dict)  # How many ranks hold each key or value head, if several.
    summed: list[nn.Module] = field(default_factory=list)


def widths(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's numbers of inputs and outputs."""
    linear = linear_within(layer)
    assert linear is not None
    first, second = full_shape(linear._parameters["weight"])  # type: ignore[arg-type]
    return (first, second) if is_transposed(linear) else (second, first)


def plan_region(region: Region, degree: int) -> RegionPlan | None:
    """None if the region stays whole: its layers are quantized, of an unknown kind, or too narrow."""
    if not all(map(linear_within, (region.columns | region.rows).values())):
        return None
    outputs = {name: widths(layer)[1] for name, layer in region.columns.items()}
    inputs = [widths(layer)[0] for layer in region.rows.values()]
    if min(*outputs.values(), *inputs) < degree:
        return None

    gathering, parent = RegionPlan(region), region.parent
    sizes = (getattr(parent, name, None) for name in _HEAD_SIZES)
    head_size = next((size for size in sizes if isinstance(size, int)), None)
    has_query = any(name in _QUERY_NAMES for name in outputs)
    is_attention = (
        has_query or len(outputs) > 2 or re.search("attention|attn", type(parent).__name__.lower()) is not None
    )
    plan = RegionPlan(region, True, head_size if is_attention else None)
    if len(inputs) > 1 or (is_attention and not head_size):
        return gathering
    if fused := next((name for name in outputs if name in FUSED_NAMES), None):
        if len(outputs) > 1 or not (sections := _sections(fused, outputs[fused], inputs[0], parent)):
            return gathering
        plan.sections[fused] = sections
    elif region.needs_whole_values or (not is_attention and set(outputs.values()) != set(inputs)):
        return gathering
    if (summed := _summed_bystanders(plan, {*outputs.values(), *inputs}, is_attention)) is None:
        return gathering
    plan.summed = summed
    if plan.head_size:
        parts = {name: plan.sections.get(name, [width]) for name, width in outputs.items()}
        if any(width % plan.head_size for sections in (inputs, *parts.values()) for width in sections):
            return gathering
        plan.copies = _share_heads(region.name, inputs[0] // plan.head_size, parts, plan.head_size, degree)
    return plan


def _sections(name: str, width: int, row_width: int, parent: nn.Module) -> list[int] | None:
    if name == "gate_up_proj":
        return [row_width, row_width] if width == 2 * row_width else None
    if type(parent).__name__ not in _STACKED_QKV or getattr(parent, "is_cross_attention", False):
        return None
    return [row_width, (width - row_width) // 2, (width - row_width) // 2]


def _summed_bystanders(plan: RegionPlan, split_widths: set[int], is_attention: bool) -> list[nn.Module] | None:
    """The other modules whose parameters act on each head alike. None if any might need the whole activations."""
    summed = []
    for module in _bystanders(plan.region, is_attention):
        sizes = {prod(full_shape(param)) for param in module.parameters()}
        is_norm = module is not plan.region.parent and "Norm" in type(module).__name__
        if module in plan.region.summed or (is_norm and sizes == {plan.head_size} and not sizes & split_widths):
            summed.append(module)
        elif is_attention or not is_norm or not sizes or sizes & split_widths:
            return None
    return summed


def _bystanders(region: Region, is_attention: bool) -> Iterator[nn.Module]:
    parent, layers = region.parent, set((region.columns | region.rows).values())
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
