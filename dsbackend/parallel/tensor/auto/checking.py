"""Checking, before a model is cut, that cutting it will not change what it computes.

Shapes and names cannot show what the code between a column layer and its row layer does. A norm that is written as a
function, or a slope for each head, would run on each rank's shard and give another result without any error. So we run
a copy of the model (see `patching.probe`) once unsharded and once as each rank, with stubs for the pairs' layers. A
column's stub returns fixed values, or the rank's shard of them. The row must then receive the same values as in the
unsharded run, or the rank's shard of them. No weight is read, and no other rank is needed.

A pair that fails gathers its activations. If it still fails, as when its module reads a weight directly, it stays
replicated.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import forward_hooks, has_backward_hooks, own_children, tree_map_only, version_of
from dsbackend.parallel.tensor.auto.blocks import first_input, input_name
from dsbackend.parallel.tensor.auto.pairs import linear_of
from dsbackend.parallel.tensor.auto.planning import PairPlan, make_head_counts_local, widths
from dsbackend.parallel.tensor.shards import take
from dsbackend.patching.forwards import Forward, foreign_forward, is_skippable
from dsbackend.patching.probe import Copies, Probe, call_with, probes_for, tensors_in
from dsbackend.patching.transformers import is_conv1d
from dsbackend.sharding.layout import TensorShard, part_sizes

_BATCH, _LENGTH = 2, 5
_DIFFERS = "the code between its layers gives another result on a shard"


def check_pairs(model: nn.Module, plans: list[PairPlan], degree: int, device: torch.device) -> list[PairPlan]:
    """Demote each plan, in place, to a form that is right. Returns those whose pairs can be cut at all."""
    for plan in plans:
        is_opaque = has_opaque_forward(plan.pair.module) or any(map(_has_unseen_code, _modules_on_shards(plan)))
        if plan.shards_activations and is_opaque:
            plan.gather_activations("a hook or a replaced forward within it would see only a shard")
    checker = _Checker(model, plans, degree)
    for probe in probes_for(device):
        checker.check_all(probe)
    for plan in checker.plans:
        if plan not in checker.checked and plan.shards_activations:
            plan.gather_activations("it could not be run on a small input, to be checked")
    return checker.plans


@dataclass
class _Trace:
    """What one pair was given and what it returned, in one run."""

    column_inputs: list[Tensor] = field(default_factory=list)
    row_inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # Of its module. A call that raised has the exception.


class _Checker:
    def __init__(self, model: nn.Module, plans: list[PairPlan], degree: int) -> None:
        self._model = model
        self._degree = degree
        self.plans = list(plans)
        self.checked: set[PairPlan] = set()

    def check_all(self, probe: Probe) -> None:
        tried = set()
        for plan in list(self.plans):
            for root, x in self._ways_to_call(plan, probe):
                if plan in self.checked:
                    break
                if (root, x.shape) not in tried:
                    tried.add((root, x.shape))
                    verified = set(self.checked)  # They have run on a better guess than this one.
                    while self._demote_failures(probe, root, x, verified):
                        pass  # A demotion may affect another pair, as when layers share their keys.

    def _ways_to_call(self, plan: PairPlan, probe: Probe) -> Iterator[tuple[nn.Module, Tensor]]:
        """We can make up a module's input only if it takes one tensor. Other arguments must come from its callers."""
        names = plan.pair.name.split(".") if plan.pair.name else []
        roots = [self._model.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]
        if len(inspect.signature(type(plan.pair.module).forward).parameters) == 2:
            roots.insert(0, roots.pop())
        width = widths(next(iter(plan.pair.columns.values())))[0]
        for root in roots:
            if any(isinstance(module, nn.Embedding) for module in root.modules()):
                yield root, probe.token_ids(_BATCH, _LENGTH)
            yield root, probe.random((_BATCH, _LENGTH, width))
            yield root, probe.random((_LENGTH, width))

    def _demote_failures(self, probe: Probe, root: nn.Module, x: Tensor, verified: set[PairPlan]) -> bool:
        """Check the pairs that run when `root` is called with `x`. Returns whether any plan was changed."""
        within = set(root.modules())
        plans = [plan for plan in self.plans if plan.pair.module in within]
        failures: dict[PairPlan, str] = {}
        for training, ranks in ((True, range(self._degree)), (False, [self._degree - 1])):
            full = _Run(probe, root, x, plans, training)
            ran = [plan for plan in plans if plan not in verified and full.has_run(plan)]
            self.checked.update(ran)
            for rank in ranks if ran else ():
                local = _Run(probe, root, x, plans, training, _Rank(rank, self._degree, full))
                found = {plan: reason for plan in ran if (reason := local.fault_of(plan))}
                if not found and not same_outputs(probe, local.output, full.output, has_heads=True):
                    found = dict.fromkeys(ran, "other code in the model reads its activations")
                failures |= found
        return self._demote(failures, plans)

    def _demote(self, failures: dict[PairPlan, str], plans: list[PairPlan]) -> bool:
        sharding = {plan: reason for plan, reason in failures.items() if plan.shards_activations}
        if not sharding:
            # A pair that fails although it gathers may be reading the sharded activations of another of its kind.
            kinds = {type(plan.pair.module) for plan in failures}
            suspects = [plan for plan in plans if plan.shards_activations and type(plan.pair.module) in kinds]
            sharding = dict.fromkeys(suspects, "another block reads its activations")
        for plan, reason in sharding.items():
            plan.gather_activations(reason)
        if not sharding:
            self.plans = [plan for plan in self.plans if plan not in failures]
        return bool(failures)


@dataclass(frozen=True)
class _Rank:
    index: int
    degree: int
    full: "_Run"

    def shard(self, tensor: Tensor, sections: Sequence[int] = (), copies: int = 1) -> Tensor:
        """This rank's part of the last dimension."""
        everything = TensorShard.full(tuple(tensor.shape))
        return take(tensor, everything.split(tensor.dim() - 1, self.index // copies, self.degree // copies, sections))


class _Run:
    """One call of a copy of `root`: unsharded, or as one rank would make it."""

    def __init__(
        self, probe: Probe, root: nn.Module, x: Tensor, plans: list[PairPlan], training: bool, rank: _Rank | None = None
    ) -> None:
        self._probe = probe
        self._rank = rank
        self._input_versions: dict[tuple[PairPlan, Tensor], int] = {}
        self._first_inputs: dict[PairPlan, Tensor] = {}  # Of the column that is called first.
        self._module_inputs: dict[PairPlan, object] = {}
        self.traces: dict[PairPlan, _Trace] = defaultdict(_Trace)
        with probe.running():
            try:
                copies = probe.copy(root, training)
                for plan in plans:
                    self._instrument(plan, copies)
                x = x.clone().requires_grad_(x.is_floating_point()).clone()
                self.output = call_with(copies[root], x, use_cache=False, decoder_input_ids=x)
            except Exception as error:  # The input is a guess, and the pairs that have run by now still count.
                self.output = error

    def has_run(self, plan: PairPlan) -> bool:
        trace = self.traces[plan]
        has_returned = any(not isinstance(output, Exception) for output in trace.outputs)
        return bool(trace.row_inputs) or has_returned

    def fault_of(self, plan: PairPlan) -> str | None:
        """Why this rank's run of the pair is not its part of the unsharded run."""
        assert self._rank is not None
        local, full = self.traces[plan], self._rank.full.traces[plan]
        row_inputs = full.row_inputs
        if plan.shards_activations:
            if not row_inputs:
                return "its row layer was not called on a small input"
            # Only replicated values require a gradient in this run, and each rank would compute only a part of it.
            if any(tensor.requires_grad for tensor in local.row_inputs):
                return "the code between its layers also uses a value that is not sharded"
            row_inputs = [self._rank.shard(tensor.detach()) for tensor in row_inputs]
        found, wanted = [local.column_inputs, local.row_inputs], [full.column_inputs, row_inputs]
        if not same_outputs(self._probe, found, wanted, has_heads=False) or len(local.outputs) != len(full.outputs):
            return _DIFFERS
        outputs = zip(local.outputs, full.outputs, strict=True)
        return None if all(same_outputs(self._probe, *both, bool(plan.head_size)) for both in outputs) else _DIFFERS

    def _instrument(self, plan: PairPlan, copies: Copies) -> None:
        pair = plan.pair
        for name, layer in pair.columns.items():
            copies[layer].forward = partial(self._column, plan, name)
        for name, layer in pair.rows.items():
            copies[layer].forward = partial(self._row, plan, name)
        module = copies[pair.module]
        module.forward = partial(self._call_module, plan, module.forward)
        for summed in plan.summed:
            copies[summed].requires_grad_(False)
        if self._rank is None:
            return
        make_head_counts_local(plan, copies[pair.parent], self._rank.degree)
        for name, layer in (pair.columns | pair.rows).items():  # So that a direct read of a weight gives it away.
            linear = linear_of(layer)
            shape = list(copies[linear].weight.shape)
            dim = int((name in pair.rows) != is_conv1d(linear))
            shape[dim] = part_sizes(shape[dim], self._rank.degree // plan.copies.get(name, 1))[0]
            copies[linear].weight = self._probe.parameter(shape, "weight")

    def _call_module(self, plan: PairPlan, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.traces[plan].outputs
        self._module_inputs.setdefault(plan, first_input(input_name(plan.pair.module), args, kwargs))
        try:
            outputs.append(inner(*args, **kwargs))
        except Exception as error:
            outputs.append(error)
        # The run goes on with the unsharded result, so that one pair's fault does not spread to the next.
        output = self._rank.full.traces[plan].outputs[len(outputs) - 1] if self._rank else outputs[-1]
        if isinstance(output, Exception):
            raise output
        return tree_map_only(Tensor, Tensor.clone, output)  # The caller may change it in place.

    def _column(self, plan: PairPlan, name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        in_features, out_features = widths(plan.pair.columns[name])
        if self._input_versions.setdefault((plan, x), version_of(x)) != version_of(x):
            plan.shares_inputs = False
        if self._first_inputs.setdefault(plan, x) is x:
            plan.same_input.add(name)
            plan.reads_module_input = x is self._module_inputs.get(plan)
        self.traces[plan].column_inputs.append(x.unflatten(-1, (in_features,)).clone())
        output = self._probe.random((*x.shape[:-1], out_features), name)
        if not plan.shards_activations:
            return output.detach().requires_grad_().clone()
        if self._rank is None:
            return output.clone()
        return self._rank.shard(output, plan.sections.get(name, ()), plan.copies.get(name, 1))

    def _row(self, plan: PairPlan, name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        in_features, out_features = widths(plan.pair.rows[name])
        if self._rank is None:
            x = x.unflatten(-1, (in_features,))  # It raises, as the layer would, if the guessed input does not fit.
        self.traces[plan].row_inputs.append(x.clone())
        return self._probe.random((*x.shape[:-1], out_features), name).detach().requires_grad_().clone()


def _modules_on_shards(plan: PairPlan) -> Iterator[nn.Module]:
    """The pair's layers, and the modules that may run between them: those without weights, and norms for each head."""
    pair = plan.pair
    weightless = [child for child in pair.parent.children() if next(child.parameters(), None) is None]
    for outer in (*pair.columns.values(), *pair.rows.values(), *plan.summed, *weightless):
        yield from outer.modules()


def _has_unseen_code(module: nn.Module) -> bool:
    """Whether the module runs a user's code that a copy of it does not, and that therefore cannot be checked."""
    has_hooks = has_backward_hooks(module) or not all(map(is_skippable, forward_hooks(module)))
    return has_hooks or has_opaque_forward(module)


def has_opaque_forward(module: nn.Module) -> bool:
    forward = foreign_forward(module)
    return forward is not None and not inspect.ismethod(forward) and "_orig_mod" not in own_children(module)


def same_outputs(probe: Probe, local: object, full: object, has_heads: bool) -> bool:
    """With `has_heads`, four-dimensional tensors may differ in size: attention weights and caches are by head."""
    if isinstance(local, Exception) or isinstance(full, Exception):
        return type(local) is type(full)
    found, wanted = tensors_in(local), tensors_in(full)
    return len(found) == len(wanted) and all(
        probe.agree(ours, theirs) or (has_heads and ours.dim() == 4 and ours.shape != theirs.shape)
        for ours, theirs in zip(found, wanted, strict=True)
    )
