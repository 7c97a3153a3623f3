"""Cutting a model into units: the blocks that are unsharded, resharded and reduced as one."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from dsbackend.zero.attributes import full_numel

LARGE_NUMEL = 4_000_000  # A layer of this size, such as an embedding, is worth a collective of its own.
_HUGE_NUMEL = 100_000_000  # A block above this size is cut further, if it has blocks within it.

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass
class Block:
    name: str
    module: nn.Module | None  # None for the root, which has what lies in no block and what blocks share.
    params: list[nn.Parameter] = field(default_factory=list)
    never_partitioned: set[nn.Parameter] = field(default_factory=set)  # The root lists them, for the whole model.


def find_blocks(model: nn.Module, is_leaf: Callable[[nn.Module], bool] = lambda _: False) -> list[Block]:
    """The root, then the model's outermost repeated blocks in the order of their definition. Each parameter is in one.

    A module for which `is_leaf` holds is never cut.
    """
    sizes = _sizes(model)
    found = {} if is_leaf(model) else dict(_outermost(model, "", sizes, is_leaf))
    root = Block("the root", None)
    blocks = {module: Block(name, module) for module, name in found.items()}
    homes: dict[nn.Parameter, Block] = {}

    def assign(module: nn.Module, block: Block) -> None:
        for param in module.parameters(recurse=False):
            homes[param] = block if homes.get(param, block) is block else root
        for child in module.children():
            assign(child, blocks.get(child, root) if block is root else block)

    assign(model, root)
    # TorchScript reads its parameters where no hook can gather them.
    root.never_partitioned = {
        p for inner in model.modules() if isinstance(inner, torch.jit.ScriptModule) for p in inner.parameters()
    }
    for param, block in homes.items():
        block.params.append(param)
    return [root, *(block for block in blocks.values() if block.params)]


def _outermost(
    parent: nn.Module, prefix: str, sizes: dict[nn.Module, int], is_leaf: Callable[[nn.Module], bool]
) -> Iterator[tuple[nn.Module, str]]:
    children = {child: prefix + name for name, child in parent.named_children() if sizes[child]}
    kinds = Counter(type(child) for child in children)
    for child, name in children.items():
        if isinstance(child, _NEVER_CALLED):
            is_block = False
        elif is_leaf(child):
            is_block = True
        elif isinstance(parent, _LISTS) or getattr(type(parent), "is_layer_list", False):
            is_block = sizes[child] <= _HUGE_NUMEL or not _has_stack(child, sizes)
        elif _is_composite(child, sizes):
            is_block = kinds[type(child)] > 1 and not _has_stack(child, sizes)
        else:
            is_block = sizes[child] >= LARGE_NUMEL
        if is_block:
            yield child, name
        else:
            yield from _outermost(child, f"{name}.", sizes, is_leaf)


def _is_composite(module: nn.Module, sizes: dict[nn.Module, int]) -> bool:
    return any(sizes[child] for child in module.children())


def _has_stack(module: nn.Module, sizes: dict[nn.Module, int]) -> bool:
    """Whether there is a list of blocks of one class anywhere within, as in an encoder."""
    for inner in module.modules():
        if isinstance(inner, _LISTS):
            kinds = Counter(type(child) for child in inner.children() if _is_composite(child, sizes))
            if max(kinds.values(), default=0) > 1:
                return True
    return False


def _sizes(model: nn.Module) -> dict[nn.Module, int]:
    sizes: dict[nn.Module, int] = {}

    def measure(module: nn.Module) -> int:
        if module not in sizes:
            own = sum(full_numel(param) for param in module.parameters(recurse=False))
            sizes[module] = own + sum(map(measure, module.children()))
        return sizes[module]

    measure(model)
    return sizes
