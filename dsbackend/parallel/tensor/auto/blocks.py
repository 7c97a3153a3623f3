"""Running a transformer block on this rank's shard of the sequence, as in Megatron's sequence parallelism.

The block's own code, its norms and its dropout see only the shard. A column-row pair all-gathers its input and
reduce-scatters its output. Any other child, such as a mixture of experts, runs on the gathered sequence.

Each call of a block decides for itself. It runs on the full sequence if there are fewer tokens than ranks, as when a
model generates, or if a user's hook would see a shard. Blocks are entered and left in hooks, which `block.compile()`
does not trace, so that all blocks share one graph.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend._torch_private import compiler_disabled, current_graph_task_id, forward_hooks, has_backward_hooks
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.parallel import collectives
from dsbackend.parallel.exchange import Exchange
from dsbackend.parallel.tensor.auto.hidden_states import SEQUENCE_DIM, from_local, to_local, unshard
from dsbackend.parallel.tensor.randomness import draw_shared_seed, seeded
from dsbackend.patching.forwards import Forward, is_skippable, skippable_hook
from dsbackend.patching.recorded_outputs import recorded_output_index
from dsbackend.sharding.layout import part_sizes
from dsbackend.zero.stage3.backward_hooks import BackwardHook

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def input_name(module: nn.Module) -> str:
    """The name of the first parameter of the module's forward."""
    return [*inspect.signature(type(module).forward).parameters, ""][1]


def first_input(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The hidden states that a module is called with."""
    return args[0] if args else kwargs.get(name)


def with_first_input(x: Tensor, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    return ((x, *args[1:]), kwargs) if args else ((), {**kwargs, name: x})


def first_output(output: Any) -> Any:
    return output[0] if type(output) in (tuple, list) else output


def with_first_output(x: Tensor, output: Any) -> Any:
    return type(output)((x, *output[1:])) if type(output) in (tuple, list) else x


class Split(NamedTuple):
    """How one call of a block is sharded. It omits the length, for which the compiler would make a graph each."""

    remainder: int  # So many of the first ranks have one more token.
    seed: Tensor | None  # The same on all ranks. It is given if the block draws from a stream of each rank's own.

    def sizes(self, shortest: int, group: Group) -> list[int]:
        return [shortest + int(rank < self.remainder) for rank in range(group.size)]


class Stack:
    """The modules around the blocks. Hidden states stay sharded only within a call of one."""

    def __init__(self, modules: Sequence[nn.Module], group: Group) -> None:
        self.group = group
        self.num_calls = 0
        self.blocks: list[BlockCall] = []
        self._watched: int | None = None  # A bit for each block.
        for module in modules:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, prepend=True, always_call=True)

    def is_watched(self, index: int) -> bool:
        """Whether a hook would see a shard of this block on any rank. Hooks for logging are often on only one.

        The ranks agree once in a forward, on the host. A recomputation takes the same answer.
        """
        if self._watched is None or not (self.num_calls or _is_in_backward()):
            own = sum(block.has_hooks() << number for number, block in enumerate(self.blocks))
            self._watched = control.all_reduce_flags(self.group, own, len(self.blocks), "the search for hooks")
        return bool(self._watched >> index & 1)

    @skippable_hook
    @compiler_disabled
    def _enter(self, _module: nn.Module, _args: object) -> None:
        self.num_calls += 1
        self._watched = None

    @skippable_hook
    @compiler_disabled
    def _leave(self, _module: nn.Module, _args: object, output: Any) -> Any:
        self.num_calls = max(self.num_calls - 1, 0)  # An earlier hook may have raised.
        return unshard(output)


class BlockCall:
    """The state of the call of one block that is running, or being recomputed."""

    def __init__(
        self, block: nn.Module, on_shards: Sequence[nn.Module], has_dropout: bool, stack: Stack, is_last: bool
    ) -> None:
        """`on_shards` are the modules within whose hooks would see a shard."""
        self.group = stack.group
        self._block = block
        self._index = len(stack.blocks)
        stack.blocks.append(self)
        self._is_last = is_last
        self._input_name = input_name(block)
        self._on_shards = list(on_shards)
        self._has_dropout = has_dropout
        self._stack = stack
        self._split: Split | None = None
        self._length: int | None = None  # While a sharded call runs.
        self._randomness = ExitStack()
        block.register_forward_pre_hook(self._enter, with_kwargs=True)
        block.register_forward_hook(self._leave, prepend=True, always_call=True)

    @property
    def split(self) -> Split | None:
        """None if the block's children are given full sequences, as they are when a user calls one directly."""
        is_running = torch.compiler.is_compiling() or self._length is not None or _is_in_backward()
        return self._split if is_running else None

    def exchange(self, shard: Tensor) -> Exchange:
        assert self._split is not None
        shortest = shard.shape[SEQUENCE_DIM] - int(self.group.rank < self._split.remainder)
        return Exchange(self.group, SEQUENCE_DIM, self._split.sizes(shortest, self.group))

    def run_by_token(self, name: str, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The forward of a module, such as a norm, whose parameters' gradients are summed over the ranks."""
        if self.split is not None or not torch.is_grad_enabled():
            return inner(*args, **kwargs)
        # Every rank has all the tokens, so each adds only its share.
        x = collectives.scale_gradient(first_input(name, args, kwargs), self.group.size)
        args, kwargs = with_first_input(x, name, args, kwargs)
        return collectives.scale_gradient(inner(*args, **kwargs), 1 / self.group.size)

    def run_gathered(self, name: str, index: int, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """The forward of a child that needs the full sequence, and computes the same on every rank."""
        if (split := self.split) is None:
            return inner(*args, **kwargs)
        shard = first_input(name, args, kwargs)
        sizes = self.exchange(shard).sizes
        args, kwargs = with_first_input(
            collectives.gather_along(shard, SEQUENCE_DIM, self.group, sizes), name, args, kwargs
        )
        output = inner(*args, **kwargs) if split.seed is None else self._run_shared(index, inner, args, kwargs)
        return with_first_output(collectives.split_along(first_output(output), SEQUENCE_DIM, self.group, sizes), output)

    def has_hooks(self) -> bool:
        return _has_hooks(self._block, 0) or any(_has_hooks(module, 1) for module in self._on_shards)

    def shared_seed(self, index: int) -> Tensor | None:
        """For the block's module number `index`, if it must draw the same numbers on ranks whose streams differ."""
        split = self.split
        return None if split is None or split.seed is None else split.seed + self.group.size + index

    @partial(compiler_disabled, recursive=False)
    def _run_shared(self, index: int, inner: Forward, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        seed = self.shared_seed(index)
        assert seed is not None
        with seeded(self.group.device, int(seed)):
            return inner(*args, **kwargs)

    @skippable_hook
    @compiler_disabled
    def _enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        x = first_input(self._input_name, args, kwargs)
        self._randomness.close()  # An interrupt skips `_leave`.
        self._split = self._length = None
        # transformers records the input of the first block, which is the one that is given a plain tensor.
        if not self._can_shard(x) or (type(x) is Tensor and _records_hidden_states(block)):
            return with_first_input(unshard(x), self._input_name, args, kwargs)
        seed = None
        if self._has_dropout and block.training:
            number = draw_shared_seed(self.group.device)
            seed = torch.tensor(number, device="cpu")
            self._randomness.enter_context(seeded(self.group.device, number + self.group.rank))
        self._length = x.shape[SEQUENCE_DIM]
        self._split = Split(self._length % self.group.size, seed)
        return with_first_input(to_local(x, self.group), self._input_name, args, kwargs)

    @skippable_hook
    @compiler_disabled
    def _leave(self, _block: nn.Module, _args: object, output: Any) -> Any:
        self._randomness.close()
        length, self._length = self._length, None
        if not isinstance(x := first_output(output), Tensor):
            return None  # The block has raised.
        if x.requires_grad:
            # A checkpoint within the block's forward recomputes it without these hooks, maybe after other calls.
            x = BackwardHook.apply(x, partial(setattr, self, "_split", self._split))
        stays_sharded = self._stack.num_calls and not self._is_last
        if stays_sharded and length is not None:
            x = from_local(x, length, self.group)
        elif length is not None:
            x = collectives.gather_along(x, SEQUENCE_DIM, self.group, part_sizes(length, self.group.size))
        elif stays_sharded and self._can_shard(x):
            x = from_local(to_local(x, self.group), x.shape[SEQUENCE_DIM], self.group)
        return with_first_output(x, output)

    def _can_shard(self, x: object) -> bool:
        if not isinstance(x, Tensor) or x.is_nested or x.dim() != 3 or x.shape[SEQUENCE_DIM] < self.group.size:
            return False
        return not self._stack.is_watched(self._index)


def _is_in_backward() -> bool:
    return current_graph_task_id() != -1


def _has_hooks(module: nn.Module, first_harmless: int) -> bool:
    """Whether a hook would see a shard. transformers' own do not, if they record output `first_harmless` or later."""
    indices = (recorded_output_index(hook) for hook in forward_hooks(module) if not is_skippable(hook))
    return has_backward_hooks(module) or any(index is None or index < first_harmless for index in indices)


def _records_hidden_states(block: nn.Module) -> bool:
    return any(recorded_output_index(hook) is not None for hook in forward_hooks(block))
