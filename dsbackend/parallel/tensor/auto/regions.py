"""Finding a model's regions: column layers that read one input, and the row layer that joins what comes of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from dsbackend.config.tensor_parallel import LayerRule, PartitionRules
from dsbackend.zero.partitioned import parameter_type

_COLUMN_STYLES = ("colwise", "colwise_rep", "colwise_gather_output")
_ROW_STYLES = ("rowwise", "rowwise_rep", "rowwise_split_input")
_SUMMED_STYLE, _WHOLE_STYLE = "replicated_with_grad_allreduce", "replicated"

# For models without a plan: the usual names of a region's columns and of its row, relative to one module.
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


@dataclass
class Region:
    name: str
    module: nn.Module  # Whose forward runs all of it.
    columns: dict[str, nn.Module] = field(default_factory=dict)
    rows: dict[str, nn.Module] = field(default_factory=dict)
    summed: list[nn.Module] = field(default_factory=list)  # Within it, and the same for every head.
    needs_whole_values: bool = False  # Whether the plan says that the code between the layers does.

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
                if is_named and ("weight" in module._parameters or hasattr(module, "base_layer")):
                    styles[module] = _style_of(rule)
    return styles


def _style_of(rule: LayerRule) -> str:
    if rule.partition_type == "column":
        return "colwise_gather_output" if rule.gather_output or rule.shape else "colwise"
    if rule.partition_type == "row":
        return "rowwise_split_input" if rule.shape else "rowwise"
    return _SUMMED_STYLE if rule.grad_allreduce else _WHOLE_STYLE


def _own_styles(model: nn.Module) -> dict[nn.Module, str]:
    """What the `_tp_plan` of a transformers model, at any depth, says of each module. Any model may have one."""
    for holder in model.modules():
        plan = vars(holder).get("_tp_plan") or getattr(type(holder), "_tp_plan", None)
        if plan:
            patterns = {re.compile(re.escape(key).replace(r"\*", r"[^.]+")): style for key, style in plan.items()}
            return {
                module: style
                for name, module in holder.named_modules()
                for pattern, style in patterns.items()
                if pattern.fullmatch(name)
            }
    return {}


def find_regions(model: nn.Module, styles: dict[nn.Module, str]) -> list[Region]:
    has_plan = any(style in _ROW_STYLES for style in styles.values())
    return list(_planned(model, styles) if has_plan else _by_usual_names(model, styles))


def is_column_style(style: str | None) -> bool:
    return style in _COLUMN_STYLES


def linear_within(layer: nn.Module) -> nn.Module | None:
    """The plain linear layer that `layer` is, or that it wraps with LoRA adapters. None for anything else."""
    if hasattr(layer, "base_layer") and hasattr(layer, "lora_A"):
        is_plain_lora = not (getattr(layer, "lora_variant", None) or any(getattr(layer, "use_dora", {}).values()))
        return linear_within(layer.base_layer) if is_plain_lora else None  # type: ignore[arg-type]
    is_plain = type(layer).forward is nn.Linear.forward or is_transposed(layer)
    return layer if is_plain and parameter_type(layer._parameters.get("weight")) is nn.Parameter else None


def is_transposed(linear: nn.Module) -> bool:
    return (type(linear).__module__, type(linear).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _planned(model: nn.Module, styles: dict[nn.Module, str]) -> Iterator[Region]:
    for name, module in model.named_modules():
        columns, rows = _children(module, styles, _COLUMN_STYLES), _children(module, styles, _ROW_STYLES)
        if columns and rows:
            is_whole = any(styles[layer] not in ("colwise", "rowwise") for layer in (columns | rows).values())
            summed = list(_children(module, styles, (_SUMMED_STYLE,)).values())
            yield Region(name, module, columns, rows, summed, needs_whole_values=is_whole)


def _children(module: nn.Module, styles: dict[nn.Module, str], wanted: tuple[str, ...]) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if styles.get(child) in wanted}


def _by_usual_names(model: nn.Module, styles: dict[nn.Module, str]) -> Iterator[Region]:
    taken = {module for module, style in styles.items() if style == _WHOLE_STYLE}
    for name, module in model.named_modules():
        for column_names, row_name in _USUAL_NAMES:
            try:
                columns = {column: module.get_submodule(column) for column in column_names}
                row = module.get_submodule(row_name)
            except AttributeError:
                continue
            if taken.isdisjoint([*columns.values(), row]):
                taken.update([*columns.values(), row])
                yield Region(name, module, columns, {row_name: row})
