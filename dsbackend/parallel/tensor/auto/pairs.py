"""Finding a model's column-row pairs: the column layers that read one input, and the row layer that follows them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from dsbackend._torch_private import own_parameters
from dsbackend.config.tensor_parallel import LayerRule, PartitionRules
from dsbackend.patching import peft
from dsbackend.patching.forwards import foreign_forward
from dsbackend.patching.transformers import is_conv1d, tp_plan_of
from dsbackend.zero.partitioned import parameter_type

_COLUMN_STYLES = ("colwise", "colwise_rep", "colwise_gather_output")
_ROW_STYLES = ("rowwise", "rowwise_rep", "rowwise_split_input")
_SUMMED_STYLE = "replicated_with_grad_allreduce"
_REPLICATED_STYLE = "replicated"

# For models without a plan: the usual names of a pair's columns and of its row, relative to one module.
_USUAL_NAMES = (
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
    (("q_proj", "k_proj", "v_proj"), "dense"),
    (("wq", "wk", "wv"), "wo"),
    (("self.query", "self.key", "self.value"), "output.dense"),
    (("qkv_proj",), "o_proj"),
    (("c_attn",), "c_proj"),
    (("gate_proj", "up_proj"), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("up_proj",), "down_proj"),
    (("w1", "w3"), "w2"),
    (("wi_0", "wi_1"), "wo"),
    (("wi",), "wo"),
    (("fc1",), "fc2"),
    (("fc_in",), "fc_out"),
    (("c_fc",), "c_proj"),
    (("dense_h_to_4h",), "dense_4h_to_h"),
    (("intermediate.dense",), "output.dense"),
)
FUSED_NAMES = ("qkv_proj", "gate_up_proj", "c_attn")
HEAD_NAMES = ("lm_head", "embed_out")


@dataclass
class Pair:
    name: str
    module: nn.Module  # Its forward calls all the layers.
    columns: dict[str, nn.Module] = field(default_factory=dict)
    rows: dict[str, nn.Module] = field(default_factory=dict)
    summed: list[nn.Module] = field(default_factory=list)  # Modules between the layers that all heads share.
    needs_full_activations: bool = False  # Whether the model's plan says so of the code between the layers.

    @property
    def parent(self) -> nn.Module:
        """The module that calls the columns, and so holds the head counts."""
        return self.module.get_submodule(next(iter(self.columns)).rpartition(".")[0])


def styles_of(model: nn.Module, rules: PartitionRules) -> dict[nn.Module, str]:
    """How each module is to be split, in transformers' words. The config's first rule that matches wins."""
    styles = _own_styles(model) if rules.use_default_specs else {}
    model_type = str(getattr(getattr(model, "config", None), "model_type", "")).lower()
    for rule in reversed(rules.layer_specs):
        if not rule.model_types or model_type in map(str.lower, rule.model_types):
            for name, module in model.named_modules():
                is_named = any(pattern.match(f"{name}.weight") for pattern in rule.patterns)
                if is_named and ("weight" in own_parameters(module) or peft.base_layer_of(module) is not None):
                    styles[module] = _style_of(rule)
    return styles


def _style_of(rule: LayerRule) -> str:
    if rule.partition_type == "column":
        return "colwise_gather_output" if rule.gather_output or rule.shape else "colwise"
    if rule.partition_type == "row":
        return "rowwise_split_input" if rule.shape else "rowwise"
    return _SUMMED_STYLE if rule.grad_allreduce else _REPLICATED_STYLE


def _own_styles(model: nn.Module) -> dict[nn.Module, str]:
    """What a `_tp_plan` at any depth says of each module, or else the `base_model_tp_plan` of a module's config."""
    for holder in model.modules():
        if plan := tp_plan_of(holder):
            return _matching(holder, plan)
    for holder in model.modules():
        if base_plan := getattr(getattr(holder, "config", None), "base_model_tp_plan", None):
            return _matching(holder, base_plan, prefix=r"(?:.+\.)?")  # Its names start at a base model within.
    return {}


def _matching(holder: nn.Module, plan: Mapping[str, str], prefix: str = "") -> dict[nn.Module, str]:
    patterns = {re.compile(prefix + re.escape(key).replace(r"\*", r"[^.]+")): style for key, style in plan.items()}
    return {
        module: style
        for name, module in holder.named_modules()
        for pattern, style in patterns.items()
        if pattern.fullmatch(name)
    }


def find_pairs(model: nn.Module, styles: dict[nn.Module, str]) -> list[Pair]:
    if any(style in _ROW_STYLES for style in styles.values()):
        return list(_planned(model, styles))
    pairs = list(_by_usual_names(model, styles))
    return [*pairs, *_lone_columns(model, styles, pairs)]


def is_column_style(style: str | None) -> bool:
    return style in _COLUMN_STYLES


def linear_within(layer: nn.Module) -> nn.Module | None:
    """The plain linear layer that `layer` is, or that it wraps with LoRA adapters. None for anything else."""
    if (base_layer := peft.base_layer_of(layer)) is not None:
        return linear_within(base_layer) if peft.is_plain_lora(layer) else None
    is_plain = type(layer).forward is nn.Linear.forward or is_conv1d(layer)
    if not is_plain or foreign_forward(layer):
        return None
    return layer if parameter_type(own_parameters(layer).get("weight")) is nn.Parameter else None


def linear_of(layer: nn.Module) -> nn.Module:
    """`linear_within`, for a layer that is known to have one."""
    linear = linear_within(layer)
    assert linear is not None
    return linear


def _planned(model: nn.Module, styles: dict[nn.Module, str]) -> Iterator[Pair]:
    for name, module in model.named_modules():
        columns, rows = _children(module, styles, _COLUMN_STYLES), _children(module, styles, _ROW_STYLES)
        if columns and rows:
            needs_full = any(styles[layer] not in ("colwise", "rowwise") for layer in (columns | rows).values())
            summed = list(_children(module, styles, (_SUMMED_STYLE,)).values())
            yield Pair(name, module, columns, rows, summed, needs_full_activations=needs_full)


def _lone_columns(model: nn.Module, styles: dict[nn.Module, str], pairs: list[Pair]) -> Iterator[Pair]:
    """In a plan with only column rules, the layers that no pair has taken make pairs without a row."""
    taken = {layer for pair in pairs for layer in (pair.columns | pair.rows).values()}
    free = {module: style for module, style in styles.items() if module not in taken}
    for name, module in model.named_modules():
        named = _children(module, free, _COLUMN_STYLES)
        if columns := {key: layer for key, layer in named.items() if key not in HEAD_NAMES}:
            yield Pair(name, module, columns, needs_full_activations=True)


def _children(module: nn.Module, styles: dict[nn.Module, str], wanted: tuple[str, ...]) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if styles.get(child) in wanted}


def _by_usual_names(model: nn.Module, styles: dict[nn.Module, str]) -> Iterator[Pair]:
    taken = {module for module, style in styles.items() if style == _REPLICATED_STYLE}
    for name, module in model.named_modules():
        for column_names, row_name in _USUAL_NAMES:
            try:
                columns = {column: module.get_submodule(column) for column in column_names}
                row = module.get_submodule(row_name)
            except AttributeError:
                continue
            if taken.isdisjoint([*columns.values(), row]):
                taken.update([*columns.values(), row])
                yield Pair(name, module, columns, {row_name: row})
