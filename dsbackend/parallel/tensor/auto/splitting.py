"""Automatic tensor parallelism: first a plan, which may refuse, and then the change of the model in place."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UnsupportedError
from dsbackend.log import logger
from dsbackend.parallel.tensor.auto import forwards
from dsbackend.parallel.tensor.auto.forwards import RegionPass
from dsbackend.parallel.tensor.auto.planning import RegionPlan, plan_region, widths
from dsbackend.parallel.tensor.auto.regions import Region, find_regions, is_transposed, linear_within, styles_of
from dsbackend.parallel.tensor.auto.vocabulary import VocabularyPlan, plan_vocabulary
from dsbackend.parallel.tensor.shards import mark, own_part
from dsbackend.sharding.dims import SubAxis
from dsbackend.sharding.layout import part_sizes
from dsbackend.sharding.spec import Partial, Shard, ShardingSpec
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.regroup import replace_values

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "n_local_heads")
_KEY_VALUE_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_local_kv_heads")
_HEADS_PER_KEY = ("num_key_value_groups", "n_rep")
_WIDTHS = ("split_size", "all_head_size", "embed_dim", "hidden_size")


class ModelPlan(NamedTuple):
    regions: list[Region]
    split: list[RegionPlan]  # Of the regions that do not stay whole.
    vocabulary: VocabularyPlan


def plan_model(model: nn.Module, options: TensorParallel, degree: int) -> ModelPlan:
    """How the model is cut, or an error if it cannot be. It reads only shapes, and needs no other rank."""
    owners: dict[nn.Parameter, set[nn.Module]] = defaultdict(set)
    for module in model.modules():
        for param in module.parameters(recurse=False):
            owners[param].add(module)

    def shares_weights(region: Region) -> bool:
        layers = (region.columns | region.rows).values()
        return any(len(owners[param]) > 1 for layer in layers for param in layer.parameters())

    styles = styles_of(model, options.partition_rules)
    regions = find_regions(model, styles)
    split = [plan for region in regions if (plan := plan_region(region, degree)) and not shares_weights(region)]
    if not split:
        raise UnsupportedError(
            f"tensor_parallel.autotp_size is {degree}, but {type(model).__name__} has no layers that can "
            "be split: plain or LoRA linear layers that its `_tp_plan` names, or with the usual names. Give it "
            'a `_tp_plan` such as {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}, or build it from the '
            "layers in dsbackend.parallel."
        )
    return ModelPlan(regions, split, plan_vocabulary(model, styles, options, owners, degree))


class Splitter:
    """Every rank makes one for the same model, and calls `apply`."""

    def __init__(self, model: nn.Module, options: TensorParallel, mesh: Mesh) -> None:
        self._mesh, self._group = mesh, mesh["tp"]
        regions, self._plans, self._vocabulary = plan_model(model, options, self._group.size)
        _warn_of_unused_rules(model, options, regions, mesh)
        self._num_whole = len(regions) - len(self._plans)
        self._optimizer_state: dict[Any, dict[str, Any]] = {}
        self._done: set[nn.Parameter] = set()

    @torch.no_grad()
    def apply(self, optimizer: Optimizer | None) -> None:
        self._optimizer_state = optimizer.state if optimizer else {}
        for plan in self._plans:
            self._split_region(plan)
        self._split_vocabulary(self._vocabulary)
        if self._mesh.world.rank == 0:
            gathering = sum(not plan.stays_split for plan in self._plans)
            logger.info(
                f"Tensor parallelism splits {len(self._plans)} attention and MLP blocks over {self._group.size} ranks"
                + (f"; {gathering} of them gather their activations, which is slower" if gathering else "")
                + (f"; {self._num_whole} more cannot be split" if self._num_whole else "")
                + "."
            )

    def _split_region(self, plan: RegionPlan) -> None:
        region, degree = plan.region, self._group.size
        call = RegionPass(self._group, plan.stays_split and _has_dropout(region.parent))
        call.follow(region.module)
        if plan.head_size:
            _make_head_counts_local(plan, degree)
        for name, layer in region.columns.items():
            sizes = None if plan.stays_split else part_sizes(widths(layer)[1], degree)
            self._cut_outputs(layer, plan.sections.get(name, ()), plan.copies.get(name, 1))
            layer.forward = partial(forwards.column, layer.forward, call, sizes)
            _route_adapter_dropout(layer, call, is_split=False)
        for layer in region.rows.values():
            sizes = None if plan.stays_split else part_sizes(widths(layer)[0], degree)
            # A LoRA adapter's first half is a row layer too, whose sum is tiny.
            for linear in (linear_within(layer), *getattr(layer, "lora_A", {}).values()):
                assert linear is not None
                self._cut(linear, "weight", 0 if is_transposed(linear) else 1)
                linear.forward = partial(forwards.row, linear, call, sizes)
            _route_adapter_dropout(layer, call, is_split=plan.stays_split)
        for module in plan.summed:
            self._sum_gradients(module)

    def _split_vocabulary(self, plan: VocabularyPlan) -> None:
        head_width = 0 if plan.head is None else widths(plan.head)[1]  # Before a tied embedding is cut.
        if plan.embedding is not None:
            embedding, size = plan.embedding, plan.embedding.num_embeddings
            sizes = part_sizes(size, self._group.size)
            self._cut(embedding, "weight", 0)
            if embedding.padding_idx is not None:
                own = embedding.padding_idx - sum(sizes[: self._group.rank])
                embedding.padding_idx = own if 0 <= own < sizes[self._group.rank] else None
            embedding.forward = partial(forwards.embedding, embedding.forward, self._group, size)  # type: ignore[method-assign]
        if plan.head is not None:
            sizes = part_sizes(head_width, self._group.size)
            self._cut_outputs(plan.head, (), 1)
            plan.head.forward = partial(forwards.head, plan.head.forward, self._group, sizes, plan.gathers_logits)
            if model := plan.causal_model:
                model.loss_function = partial(forwards.causal_loss, model.loss_function, self._group, sizes)

    def _cut_outputs(self, layer: nn.Module, sections: Sequence[int], copies: int) -> None:
        for linear in (linear_within(layer), *getattr(layer, "lora_B", {}).values()):
            assert linear is not None
            self._cut(linear, "weight", 1 if is_transposed(linear) else 0, sections, copies)
            self._cut(linear, "bias", 0, sections, copies)
            if is_transposed(linear):
                linear.nf = widths(linear)[1]  # It shapes its output by this.
        for first_half in getattr(layer, "lora_A", {}).values():
            self._sum_gradients(first_half)

    def _cut(self, module: nn.Module, name: str, dim: int, sections: Sequence[int] = (), copies: int = 1) -> None:
        """Each run of `copies` ranks holds one slice."""
        param, group = module._parameters.get(name), self._group
        if param is None or param in self._done:
            return
        self._done.add(param)
        shard, sharers = Shard(dim, tuple(sections)), SubAxis(("tp",), copies)
        spec = ShardingSpec(None, full_shape(param), {"tp": shard})
        if copies > 1:
            spec = replace(spec, placements={sharers.outer: shard, sharers: Partial()})
            self._mesh.make_group(sharers)  # See Note [Making groups].
        if not (sharded_slot_of(param) or param.is_meta):
            values = param.data.to(group.device).contiguous()
            group.broadcast(values, "a weight that is being split").wait()
            param.data = values
        replace_values(param, lambda whole: own_part(whole, spec, self._mesh), self._mesh.data)
        mark(module, name, spec)
        state = self._optimizer_state.get(param, {})
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == spec.global_shape:
                state[key] = own_part(value, spec, self._mesh)

    def _sum_gradients(self, module: nn.Module) -> None:
        for inner in module.modules():
            for name, _ in inner.named_parameters(recurse=False):
                mark(inner, name, ShardingSpec(placements={"tp": Partial()}))


def _warn_of_unused_rules(model: nn.Module, options: TensorParallel, regions: list[Region], mesh: Mesh) -> None:
    asked = styles_of(model, options.partition_rules.model_copy(update={"use_default_specs": False}))
    used = {layer for region in regions for layer in (region.columns | region.rows).values()}
    unused = [
        name
        for name, module in model.named_modules()
        if asked.get(module, "").startswith(("colwise", "rowwise"))
        and module not in used
        and not name.endswith(("lm_head", "embed_out"))
    ]
    if unused and mesh.world.rank == 0:
        logger.warning(
            f"partition_config names {len(unused)} layers, such as {unused[0]}, that stay whole: a column layer is "
            "split only together with a row layer of the same parent module."
        )


def _route_adapter_dropout(layer: nn.Module, call: RegionPass, is_split: bool) -> None:
    for dropout in getattr(layer, "lora_dropout", {}).values():
        if not isinstance(dropout, nn.Identity):
            dropout.forward = partial(call.drop_out, dropout.forward, is_split)


def _has_dropout(module: nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
    return any(rates) or any(isinstance(inner, nn.Dropout) and inner.p for inner in module.modules())


def _make_head_counts_local(plan: RegionPlan, degree: int) -> None:
    """Attention modules reshape by their own attributes, which must now describe this rank's heads."""
    assert plan.head_size is not None
    parent, region = plan.region.parent, plan.region
    width = widths(next(iter(region.rows.values())))[0]
    narrowest = min(min(plan.sections.get(name, [widths(layer)[1]])) for name, layer in region.columns.items())
    heads, key_heads = width // plan.head_size, min(narrowest, width) // plan.head_size
    own_heads, own_key_heads = heads // degree, max(key_heads // degree, 1)
    changes = {
        _HEAD_COUNTS: (heads, own_heads),
        _KEY_VALUE_HEAD_COUNTS: (key_heads, own_key_heads),
        _HEADS_PER_KEY: (heads // key_heads, own_heads // own_key_heads),
        _WIDTHS: (width, width // degree),
    }
    holders: list[Any] = [parent]
    if "qkv_proj" in plan.sections:  # Phi-3 finds the keys in its fused output by the config's count.
        parent.config = copy.copy(parent.config)
        holders.append(parent.config)
    for holder in holders:
        for names, (whole, own) in changes.items():
            for name in names:
                if vars(holder).get(name) == whole:
                    setattr(holder, name, own)
