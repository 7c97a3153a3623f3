"""`dsbackend.compile`: each repeated block's forward goes through `torch.compile`, and blocks of a class share graphs.

The block's hooks, stage 3's among them, stay outside. A graph serves every batch size and sequence length.
"""

from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import (
    compiler_settings,
    graph_break_errors,
    mark_dynamic,
    prefer_oldest_graph,
    tree_leaves,
)
from dsbackend.blocks import caches
from dsbackend.blocks.captured_outputs import collected_apart
from dsbackend.log import logger
from dsbackend.patching.forwards import Forward

# Training and evaluation, with a mask and without, and with adapters on and off each take graphs. torch allows 8.
_MAX_GRAPHS = 64

_broken_up: set[type] = set()  # The classes of the blocks that do not fit in one graph.


def as_one_graph(kind: type, is_selective: bool, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Run a block of this class as one graph, unless one of its class has turned out not to fit in one."""
    if torch.compiler.is_compiling():
        return inner(*args, **kwargs)
    if caches.has_cache(args, kwargs):
        if torch.is_grad_enabled():
            _warn_of_cache()
        return inner(*args, **kwargs)
    _mark_token_dims(args, kwargs)
    if kind not in _broken_up:
        try:
            with compiler_settings(_MAX_GRAPHS), collected_apart(kind):
                return _compiled_call(kind, fullgraph=True)(inner, args, kwargs)
        except Exception as error:
            if not _is_graph_break(error):
                raise
            _broken_up.add(kind)
            outcome = 'runs uncompiled where recompute is "selective"' if is_selective else "is compiled in pieces"
            reason = " ".join(str(error).strip().partition("Hint:")[0].split())[:300]
            logger.warning(f"{kind.__name__} {outcome}, because it does not fit in one graph: {reason}")
    return inner(*args, **kwargs)


def in_pieces(kind: type, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Compile what can be of a block that `as_one_graph`, which lies around this, has given up on."""
    if torch.compiler.is_compiling() or kind not in _broken_up or caches.has_cache(args, kwargs):
        return inner(*args, **kwargs)
    with compiler_settings(_MAX_GRAPHS):
        return _compiled_call(kind, fullgraph=False)(inner, args, kwargs)


def with_input_requiring_grad(block: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Above frozen embeddings, as with LoRA, the first block would need a graph of its own, with another backward."""
    hidden = args[0] if args and torch.is_grad_enabled() and not torch.compiler.is_compiling() else None
    is_constant = isinstance(hidden, Tensor) and hidden.is_floating_point() and not hidden.requires_grad
    if is_constant and any(param.requires_grad for param in block.parameters()):  # So backward comes this far anyway.
        args = (args[0].detach().requires_grad_(), *args[1:])
    return inner(*args, **kwargs)


def _is_graph_break(error: Exception) -> bool:
    """Such an error comes from tracing, so the block has not run. A backward that reads values fails only later."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    in_backend = getattr(error, "inner_exception", None)
    return isinstance(error, graph_break_errors()) or isinstance(in_backend, GuardOnDataDependentSymNode)


def _mark_token_dims(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Those of masks and positions, and all but the features of other inputs. Images are left to the compiler."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is Tensor and not leaf.is_nested]
    if tensors and tensors[0].dim() <= 3:
        for tensor in tensors:
            has_features = tensor.is_floating_point() and tensor.dim() <= 3
            mark_dynamic(tensor, range(tensor.dim() - has_features))


def _call(inner: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return inner(*args, **kwargs)


@cache
def _compiled_call(kind: type, fullgraph: bool) -> Forward:
    """torch keeps graphs, and what it has learned of shapes, by a function's code and name. Each class gets its own."""
    # A checkpoint around a block must recompute with the graph that it first ran, also once a later one would do.
    prefer_oldest_graph()
    return torch.compile(FunctionType(_call.__code__.replace(co_name=kind.__name__), globals()), fullgraph=fullgraph)


@cache
def _warn_of_cache() -> None:
    logger.warning("Blocks run uncompiled while they fill a key-value cache. Train without use_cache=True.")
