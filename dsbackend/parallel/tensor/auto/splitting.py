"""Automatic tensor parallelism: first a plan, which may refuse, and then the change of the model in place."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import nn
from torch.optim import Optimizer

from dsbackend._torch_private import own_parameters
from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UnsupportedError
from dsbackend.log import logger
from dsbackend.parallel.tensor.auto import forwards
from dsbackend.parallel.tensor.auto.block_checking import BlockPlan, plan_blocks
from dsbackend.parallel.tensor.auto.blocks import BlockCall, Stack, input_name
from dsbackend.parallel.tensor.auto.checking import check_pairs
from dsbackend.parallel.tensor.auto.forwards import PairCall
from dsbackend.parallel.tensor.auto.pairs import HEAD_NAMES, Pair, find_pairs, linear_of, styles_of
from dsbackend.parallel.tensor.auto.planning import PairPlan, has_dropout, make_head_counts_local, plan_pair, widths
from dsbackend.parallel.tensor.auto.request import request_of
from dsbackend.parallel.tensor.auto.state_dict import guard_state_dict
from dsbackend.parallel.tensor.auto.vocabulary import VocabularyPlan, owners_of, plan_vocabulary
from dsbackend.parallel.tensor.shards import local_shard, ranks_sharded_over, record_ranks, record_spec
from dsbackend.parallel.traceable import make_traceable
from dsbackend.patching.forwards import replace_forward, wrap_forward
from dsbackend.patching.peft import adapters_of
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.patching.transformers import is_conv1d
from dsbackend.sharding.dims import SubAxis
from dsbackend.sharding.layout import part_sizes
from dsbackend.sharding.spec import Partial, Shard, set_spec, spec_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.regroup import replace_values

_OWNER = "tensor parallelism"


class ModelPlan(NamedTuple):
    pairs: list[Pair]
    split: list[PairPlan]  # Of the pairs that do not stay replicated.
    blocks: list[BlockPlan]
    vocabulary: VocabularyPlan
    unused_rules: list[str]


def plan_model(
    model: nn.Module, options: TensorParallel, degree: int, device: torch.device, shards_sequence: bool = True
) -> ModelPlan:
    """How the model is cut, or an error if it cannot be. It reads no weight, and needs no other rank."""
    owners = owners_of(model)

    def shares_weights(pair: Pair) -> bool:
        layers = (pair.columns | pair.rows).values()
        return any(len(owners[param]) > 1 for layer in layers for param in layer.parameters())

    styles = styles_of(model, options.partition_rules)
    pairs = find_pairs(model, styles)
    split = [plan for pair in pairs if (plan := plan_pair(pair, degree)) and not shares_weights(pair)]
    split = check_pairs(model, split, degree, device)
    vocabulary = plan_vocabulary(model, styles, options, owners, degree)
    if not split and (pairs or vocabulary.head is None):
        raise UnsupportedError(
            f"tensor_parallel.autotp_size is {degree}, but {type(model).__name__} has no layers that can "
            "be split: plain or LoRA linear layers that its `_tp_plan` names, or with the usual names. Give it "
            'a `_tp_plan` such as {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}, or build it from the '
            "layers in dsbackend.parallel."
        )
    blocks = plan_blocks(model, split, owners, device) if shards_sequence else []
    return ModelPlan(pairs, split, blocks, vocabulary, _unused_rules(model, options, pairs))


class AutoTensorParallel(Transform[ModelPlan]):
    name = _OWNER

    def plan(self, model: nn.Module, job: JobDescription) -> ModelPlan | None:
        if request_of(model, job.config).size == 1 or ranks_sharded_over(model):
            return None
        shards_sequence = job.config.dsbackend.autotp_shards_sequence
        return plan_model(model, job.config.tensor_parallel, job.dims.size("tp"), job.device, shards_sequence)

    @torch.no_grad()
    def apply(self, model: nn.Module, plan: ModelPlan, mesh: Mesh, optimizer: Optimizer | None) -> None:
        _check_same_plan(plan, mesh)
        splitter = _Splitter(mesh, optimizer)
        splitter.split_blocks(model, plan.blocks, plan.split)
        splitter.split_vocabulary(plan.vocabulary)
        record_ranks(model, mesh["tp"])
        if mesh.world.rank == 0:
            _log_plan(plan, mesh["tp"].size)


class _Splitter:
    def __init__(self, mesh: Mesh, optimizer: Optimizer | None) -> None:
        self._mesh = mesh
        self._group = make_traceable(mesh["tp"])
        self._optimizer_state = optimizer.state if optimizer else {}
        self._done: set[nn.Parameter] = set()
        self._counts: Counter[BlockCall | None] = Counter()

    def split_blocks(self, model: nn.Module, blocks: list[BlockPlan], pairs: list[PairPlan]) -> None:
        blocks = [plan for plan in blocks if plan.shards_sequence]
        sharded = {plan.block for plan in blocks}
        contents = {module: [inner for inner in module.modules() if inner in sharded] for module in model.modules()}
        # A `ModuleList` is never called, so it needs no hook, but it does say which block is the last.
        around = [module for module, within in contents.items() if len(within) > 1]
        stack = Stack([module for module in around if type(module).forward is not nn.Module.forward], self._group)
        last = {contents[module][-1] for module in around}
        calls = {plan.block: self._enter_block(plan, stack, plan.block in last) for plan in blocks}
        homes = {pair: calls[plan.block] for plan in blocks for pair in plan.pairs}
        for pair in pairs:
            self._split_pair(pair, homes.get(pair))
        for plan in blocks:  # Last, because these go around the forward of a pair's module.
            for child in plan.gathered:
                wrapper = partial(calls[plan.block].run_gathered, input_name(child), self._number_in(calls[plan.block]))
                wrap_forward(child, _OWNER, wrapper)

    def _enter_block(self, plan: BlockPlan, stack: Stack, is_last: bool) -> BlockCall:
        call = BlockCall(plan.block, plan.modules_on_shards(), has_dropout(plan.block), stack, is_last)
        for module in plan.by_token:
            self._run_by_token(module, call)
        return call

    def _run_by_token(self, module: nn.Module, block: BlockCall) -> None:
        if next(module.parameters(), None) is not None:
            self._sum_gradients(module)
            wrap_forward(module, _OWNER, partial(block.run_by_token, input_name(module)))

    def _number_in(self, block: BlockCall | None) -> int:
        """Numbers the modules of a block that need seeds of their own."""
        self._counts[block] += 1
        return self._counts[block]

    def _split_pair(self, plan: PairPlan, block: BlockCall | None) -> None:
        pair = plan.pair
        degree = self._group.size
        call = PairCall(plan, self._group, plan.shards_activations and has_dropout(pair.parent), block)
        wrap_forward(pair.module, _OWNER, partial(call.run, pair.module))
        make_head_counts_local(plan, pair.parent, degree)
        for index, (name, layer) in enumerate(pair.columns.items()):
            sizes = None if plan.shards_activations else part_sizes(widths(layer)[1], degree)
            self._cut_outputs(layer, plan.sections.get(name, ()), plan.copies.get(name, 1))
            replace_forward(linear_of(layer), _OWNER, partial(call.product, index))
            wrap_forward(layer, _OWNER, partial(forwards.column, call, index, sizes))
            self._wrap_dropouts(layer, call, is_sharded=False)
        for layer in pair.rows.values():
            sizes = None if plan.shards_activations else part_sizes(widths(layer)[0], degree)
            # A LoRA adapter's first layer is a row layer too, whose reduction is tiny.
            for linear in (linear_of(layer), *adapters_of(layer).lora_a):
                self._cut(linear, "weight", 0 if is_conv1d(linear) else 1)
                replace_forward(linear, _OWNER, partial(forwards.row, call, sizes, is_conv1d(linear)))
                if block and own_parameters(linear).get("bias") is not None:
                    _sum_gradient(linear, "bias")
            for lora_b in adapters_of(layer).lora_b if block else ():
                self._run_by_token(lora_b, cast(BlockCall, block))
            self._wrap_dropouts(layer, call, plan.shards_activations)
        for module in plan.summed:
            self._sum_gradients(module)

    def _wrap_dropouts(self, layer: nn.Module, call: PairCall, is_sharded: bool) -> None:
        for dropout in adapters_of(layer).dropouts:
            number = self._number_in(call.block)
            wrap_forward(dropout, _OWNER, partial(call.drop_out, cast(nn.Dropout, dropout), number, is_sharded))

    def split_vocabulary(self, plan: VocabularyPlan) -> None:
        head_width = 0 if plan.head is None else widths(plan.head)[1]  # Read before a tied embedding is cut.
        if (embedding := plan.embedding) is not None:
            sizes = part_sizes(embedding.num_embeddings, self._group.size)
            self._cut(embedding, "weight", 0)
            if embedding.padding_idx is not None:
                local = embedding.padding_idx - sum(sizes[: self._group.rank])
                embedding.padding_idx = local if 0 <= local < sizes[self._group.rank] else None
            wrap_forward(embedding, _OWNER, partial(forwards.embedding, self._group, embedding.num_embeddings))
        if plan.head is not None:
            sizes = part_sizes(head_width, self._group.size)
            self._cut_outputs(plan.head, (), 1)
            wrap_forward(plan.head, _OWNER, partial(forwards.head, self._group, sizes, plan.gathers_logits))
            if model := plan.causal_model:
                model.loss_function = partial(forwards.causal_loss, model.loss_function, self._group, sizes)

    def _cut_outputs(self, layer: nn.Module, sections: Sequence[int], copies: int) -> None:
        for linear in (linear_of(layer), *adapters_of(layer).lora_b):
            self._cut(linear, "weight", 1 if is_conv1d(linear) else 0, sections, copies)
            self._cut(linear, "bias", 0, sections, copies)
            if is_conv1d(linear):
                vars(linear)["nf"] = widths(linear)[1]  # It reshapes its output by this.
        for lora_a in adapters_of(layer).lora_a:
            self._sum_gradients(lora_a)

    def _cut(self, module: nn.Module, name: str, dim: int, sections: Sequence[int] = (), copies: int = 1) -> None:
        """Replace a parameter's values, and its optimizer state, by this rank's shard. `copies` ranks hold each."""
        param = own_parameters(module).get(name)
        if param is None:
            return
        if param not in self._done:  # A tied weight is cut once.
            self._done.add(param)
            self._cut_values(param, dim, sections, copies)
        record_spec(module, name, spec_of(param))
        if shard := self._mesh.shard_of(spec_of(param)):
            guard_state_dict(module, name, shard)

    def _cut_values(self, param: nn.Parameter, dim: int, sections: Sequence[int], copies: int) -> None:
        shard = Shard(dim, tuple(sections))
        spec = replace(spec_of(param), global_shape=full_shape(param))
        if copies > 1:
            sharers = SubAxis(("tp",), copies)
            spec = spec.placed(sharers.outer, shard).placed(sharers, Partial())
            self._mesh.make_group(sharers)  # See Note [Making groups].
        else:
            spec = spec.placed("tp", shard)
        if not (sharded_slot_of(param) or param.is_meta):
            values = param.data.to(self._group.device).contiguous()
            self._group.broadcast(values, "a weight that is being split").wait()
            param.data = values
        replace_values(param, lambda full: local_shard(full, spec, self._mesh), self._mesh.data)
        set_spec(param, spec)
        state = self._optimizer_state.get(param, {})
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == spec.global_shape:
                state[key] = local_shard(value, spec, self._mesh)

    def _sum_gradients(self, module: nn.Module) -> None:
        for inner in module.modules():
            for name, _ in inner.named_parameters(recurse=False):
                _sum_gradient(inner, name)


def _sum_gradient(module: nn.Module, name: str) -> None:
    record_spec(module, name, spec_of(own_parameters(module)[name]).placed("tp", Partial()))


def _unused_rules(model: nn.Module, options: TensorParallel, pairs: list[Pair]) -> list[str]:
    """The layers that the config asks to shard, but that belong to no pair."""
    asked = styles_of(model, options.partition_rules.model_copy(update={"use_default_specs": False}))
    used = {layer for pair in pairs for layer in (pair.columns | pair.rows).values()}
    return [
        name
        for name, module in model.named_modules()
        if asked.get(module, "").startswith(("colwise", "rowwise"))
        and module not in used
        and not name.endswith(HEAD_NAMES)
    ]


def _check_same_plan(plan: ModelPlan, mesh: Mesh) -> None:
    """Ranks that cut a pair in different ways would wait for different collectives."""
    ours = [f"{each.pair.name} {each.shards_activations}" for each in plan.split]
    ours += [f"{each.name} {len(each.pairs)} {each.shards_sequence}" for each in plan.blocks]
    plans = [set(other) for other in control.all_gather_json(mesh["tp"], ours, "the tensor-parallel plan")]
    if differing := set.union(*plans) - set.intersection(*plans):
        raise UnsupportedError(
            f"The tensor-parallel ranks would cut {min(differing).split(' ')[0] or 'the model'} in different ways, "
            "because its code or its buffers differ between them. Build the same model on every rank."
        )


def _log_plan(plan: ModelPlan, degree: int) -> None:
    if unused := plan.unused_rules:
        logger.warning(
            f"partition_config names {len(unused)} layers, such as {unused[0]}, that stay whole: in a plan with "
            "row rules, a layer is split only as part of a column-row pair in one parent module."
        )
    examples = {each.why_demoted: each.pair.name for each in reversed(plan.split) if each.why_demoted}
    for reason, name in examples.items():
        logger.info(f"Tensor parallelism gathers the activations of blocks such as {name or 'the model'}: {reason}.")
    examples = {each.why_not: each.name for each in reversed(plan.blocks) if each.why_not}
    for reason, name in examples.items():
        logger.info(f"Tensor parallelism does not shard the sequence in blocks such as {name}: {reason}.")
    num_gathering = sum(not each.shards_activations for each in plan.split)
    num_replicated = len(plan.pairs) - len(plan.split)
    logger.info(
        f"Tensor parallelism splits {len(plan.split)} attention and MLP blocks over {degree} ranks"
        + (f"; {num_gathering} of them gather their activations, which is slower" if num_gathering else "")
        + (f"; {num_replicated} more cannot be split" if num_replicated else "")
        + "."
    )
