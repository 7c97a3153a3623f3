"""Deciding which blocks run on shards of the sequence. See blocks.py for how they do.

That is right only if the block's own code and its norms treat each token by itself. So a copy of the model (see
`patching.probe`) is run on a small input, and each block is then run again on some of its tokens, with stubs for the
children that get the full sequence. Its output and their inputs must be those tokens of what they were before.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend._torch_private import tree_map_only
from dsbackend.device.current import default_generator
from dsbackend.parallel.tensor.auto.blocks import (
    Arguments,
    first_input,
    first_output,
    input_name,
    with_first_input,
    with_first_output,
)
from dsbackend.parallel.tensor.auto.checking import has_opaque_forward, same_outputs
from dsbackend.parallel.tensor.auto.planning import PairPlan, has_dropout, widths
from dsbackend.patching.forwards import Forward
from dsbackend.patching.probe import Copies, Probe, call_with, probes_for, tensors_in

_BATCH, _LENGTH = 2, 5
_SHARDS = (slice(0, 3), slice(3, 5))
_NOT_RUN = "it could not be run on a small input, to be checked"
_DIFFERS = "its own code gives another result on a part of the sequence"


@dataclass(eq=False)
class BlockPlan:
    name: str
    block: nn.Module  # The modules of one or more pairs are its children.
    pairs: list[PairPlan]  # Those whose row layers reduce-scatter.
    by_token: list[nn.Module] = field(default_factory=list)  # The children that run on the shard.
    why_not: str | None = _NOT_RUN

    @property
    def shards_sequence(self) -> bool:
        return self.why_not is None

    @property
    def gathered(self) -> list[nn.Module]:
        """The children that are given the full sequence, and return it."""
        others = {*self.by_token, *(plan.pair.module for plan in self.pairs)}
        return [child for child in self.block.children() if child not in others]

    def modules_on_shards(self) -> list[nn.Module]:
        """The modules within the block whose input or output may be a shard."""
        pairs = [plan.pair for plan in self.pairs]
        outer = [*self.by_token, *(row for pair in pairs for row in pair.rows.values())]
        outer += [child for pair in pairs for child in pair.module.children() if isinstance(child, nn.Dropout)]
        return list(dict.fromkeys([*self.block.children(), *(inner for module in outer for inner in module.modules())]))


def plan_blocks(
    model: nn.Module, pairs: list[PairPlan], owners: Mapping[nn.Parameter, set[nn.Module]], device: torch.device
) -> list[BlockPlan]:
    """A plan for each of the repeated modules whose children are pairs."""
    plans = list(_candidates(model, pairs))
    for plan in plans:
        plan.why_not = _why_unsuitable(plan, owners) or _NOT_RUN
    for probe in probes_for(device):
        for root in _callers(model, plans):
            within = set(root.modules())
            if waiting := [plan for plan in plans if plan.why_not == _NOT_RUN and plan.block in within]:
                _check_within(root, waiting, probe)
    return plans


def _candidates(model: nn.Module, pairs: list[PairPlan]) -> Iterator[BlockPlan]:
    by_module = defaultdict(list)
    for plan in pairs:
        by_module[plan.pair.module].append(plan)
    listed = {child for module in model.modules() if _is_list(module) for child in module.children()}
    for name, block in model.named_modules():
        within = [by_module[child] for child in block.children() if child in by_module]
        if within and block in listed and block not in by_module and not _is_list(block):
            own = [plans[0] for plans in within if len(plans) == 1 and _may_scatter(plans[0])]
            yield BlockPlan(name, block, own, [child for child in block.children() if _is_by_token(child)])


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _is_by_token(module: nn.Module) -> bool:
    is_norm = "Norm" in type(module).__name__ and next(module.buffers(), None) is None
    return is_norm or type(module) in (nn.Dropout, nn.Identity)


def _may_scatter(plan: PairPlan) -> bool:
    """Dropout on gathered activations needs the ranks' shared stream, which a sharded block does not draw from."""
    is_random = not plan.shards_activations and has_dropout(plan.pair.module)
    return len(plan.pair.rows) == 1 and plan.shares_inputs and not is_random


def _why_unsuitable(plan: BlockPlan, owners: Mapping[nn.Parameter, set[nn.Module]]) -> str | None:
    if next(plan.block.parameters(recurse=False), None) is not None:
        return "it has parameters outside its layers"
    if any(len(owners[param]) > 1 for module in plan.by_token for param in module.parameters()):
        return "it shares a norm's weights"
    if any(map(has_opaque_forward, [plan.block, *plan.modules_on_shards()])):
        return "a replaced forward within it would see only a shard"
    return None


def _callers(model: nn.Module, plans: list[BlockPlan]) -> list[nn.Module]:
    """The modules around the blocks, which make their other arguments, outermost first. Then the blocks themselves."""
    paths = [plan.name.split(".") for plan in plans]
    names = {".".join(path[:depth]): depth for path in paths for depth in range(len(path) + 1)}
    modules = [model.get_submodule(name) for name in sorted(names, key=names.__getitem__)]
    return [module for module in modules if type(module).forward is not nn.Module.forward]


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def _check_within(root: nn.Module, plans: list[BlockPlan], probe: Probe) -> None:
    inputs = [probe.random((_BATCH, _LENGTH, width)) for width in {_width_of(plan) for plan in plans if plan.pairs}]
    if any(isinstance(module, nn.Embedding) for module in root.modules()):
        inputs.insert(0, probe.token_ids(_BATCH, _LENGTH))
    for x in inputs:
        waiting = [plan for plan in plans if plan.why_not == _NOT_RUN]
        for training in (True, False):
            if not waiting:
                break
            with probe.running():
                copies = probe.copy(root, training)
                calls = _record_calls(copies[root], x, [copies[plan.block] for plan in waiting])
                for plan in waiting:
                    found = calls[copies[plan.block]]
                    plan.why_not = _BlockCheck(plan, copies, probe).fault(found[0]) if found else _NOT_RUN
            waiting = [plan for plan in waiting if plan.shards_sequence]


def _width_of(plan: BlockPlan) -> int:
    return widths(next(iter(plan.pairs[0].pair.columns.values())))[0]


def _record_calls(root: nn.Module, x: Tensor, blocks: list[nn.Module]) -> dict[nn.Module, list[_Call]]:
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)
    mask = torch.ones(_BATCH, _LENGTH, dtype=torch.long)
    mask[0, -1] = 0  # Some models drop a mask that has no padding.
    offered: dict[str, Any] = {} if x.is_floating_point() else {"attention_mask": mask, "decoder_input_ids": x}
    with ExitStack() as patches:
        for block in blocks:
            patches.enter_context(_patched(block, partial(_record, calls[block])))
        with suppress(Exception):  # The input is a guess, and the blocks that have run by now still count.
            call_with(root, x.clone(), use_cache=False, **offered)
    return calls


def _record(calls: list[_Call], inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given_args, given_kwargs = _copied((args, kwargs))
    output = inner(*args, **kwargs)
    calls.append(_Call(given_args, given_kwargs, _copied(output)))
    return output


class _BlockCheck:
    def __init__(self, plan: BlockPlan, copies: Copies, probe: Probe) -> None:
        self._plan = plan
        self._copies = copies
        self._probe = probe
        self._block = copies[plan.block]
        self._mixing = [child for child in plan.block.children() if child not in plan.by_token]
        self._calls: dict[nn.Module, list[_Call]] = defaultdict(list)
        self._replicated: list[Tensor] = []  # What a sharded run is given in full.

    def fault(self, call: _Call) -> str | None:
        """Why the block cannot run on a shard. It also takes the pairs that cannot reduce-scatter from the plan."""
        try:
            with ExitStack() as patches:
                for child in self._plan.block.children():
                    patches.enter_context(_patched(self._copies[child], partial(_record, self._calls[child])))
                args, kwargs = _copied((call.args, call.kwargs))
                call = call._replace(output=self._block(*args, **kwargs))
            if any(not calls and next(child.parameters(), None) is not None for child, calls in self._calls.items()):
                return "some of its layers were not called on a small input"
            self._plan.pairs = list(filter(self._returns_its_row, self._plan.pairs))
            if not self._plan.pairs:
                return "none of its attention and MLP blocks returns its last layer's output as it is"
            return next(filter(None, (self._fault_on(tokens, call) for tokens in _SHARDS)), None)
        except Exception:  # Code that needs the full sequence fails on a shard in many ways.
            return _DIFFERS

    def _returns_its_row(self, plan: PairPlan) -> bool:
        (row,) = plan.pair.rows.values()
        shards = []

        def scatter(inner: Forward, x: Tensor) -> Tensor:
            assert x.shape[:-1] == (_BATCH, _LENGTH)
            shards.append(inner(x)[:, _SHARDS[0]].clone())
            return shards[-1]

        call = self._calls[plan.pair.module][0]
        args, kwargs = _copied((call.args, call.kwargs))
        with suppress(Exception), _patched(self._copies[row], scatter):
            output = self._copies[plan.pair.module](*args, **kwargs)
            is_unchanged = self._probe.agree(first_output(output), first_output(call.output)[:, _SHARDS[0]])
            others, wanted = (tensors_in(each)[1:] for each in (output, call.output))
            is_row = len(shards) == 1 and first_output(output) is shards[0]
            return is_row and is_unchanged and same_outputs(self._probe, others, wanted, has_heads=False)
        return False

    def _fault_on(self, tokens: slice, call: _Call) -> str | None:
        self._replicated = []
        args, kwargs = tree_map_only(Tensor, self._tracked, (call.args, call.kwargs))
        args, kwargs = _shard_inputs(self._block, args, kwargs, tokens)
        generator = default_generator(self._probe.device)
        state = generator.get_state()
        with ExitStack() as patches:
            for child in self._mixing:
                stub = partial(self._stub, self._copies[child], iter(self._calls[child]), tokens)
                patches.enter_context(_patched(self._copies[child], stub))
            output = self._block(*args, **kwargs)
        if not torch.equal(state, generator.get_state()):
            return "it draws random numbers other than by dropout"
        self._check_uses(first_output(output))
        return None if same_outputs(self._probe, output, _shard_output(call.output, tokens), False) else _DIFFERS

    def _stub(
        self, child: nn.Module, calls: Iterator[_Call], tokens: slice, _inner: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = next(calls)
        wanted = _shard_inputs(child, call.args, call.kwargs, tokens)
        if not same_outputs(self._probe, (args, kwargs), wanted, has_heads=False):
            raise ValueError("The child's inputs differ.")
        self._check_uses(first_input(input_name(child), args, kwargs))
        return _shard_output(tree_map_only(Tensor, self._tracked, call.output), tokens)

    def _tracked(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        self._replicated.append(tensor.detach().clone().requires_grad_())
        return self._replicated[-1]

    def _check_uses(self, shard: Tensor) -> None:
        """A replicated value or a weight that went into a shard would get only a part of its gradient on each rank."""
        weights = [param for child in self._mixing for param in self._copies[child].parameters()]
        leaves = [tensor for tensor in (*self._replicated, *weights) if tensor.requires_grad]
        if shard.requires_grad:
            grads = torch.autograd.grad(shard.sum(), leaves, retain_graph=True, allow_unused=True)
            if any(grad is not None for grad in grads):
                raise ValueError("The block's own code uses a value that is not sharded.")


def _shard_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tokens: slice) -> Arguments:
    name = input_name(module)
    return with_first_input(_shard(first_input(name, args, kwargs), tokens), name, args, kwargs)


def _shard_output(output: Any, tokens: slice) -> Any:
    return with_first_output(_shard(first_output(output), tokens), output)


def _shard(hidden: Tensor, tokens: slice) -> Tensor:
    if hidden.shape[:-1] != (_BATCH, _LENGTH):
        raise ValueError("These are not hidden states.")
    return hidden.detach()[:, tokens].clone()


def _copied(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


@contextmanager
def _patched(copy: nn.Module, wrapper: Forward) -> Iterator[None]:
    inner = copy.forward
    copy.forward = partial(wrapper, inner)
    try:
        yield
    finally:
        copy.forward = inner
