"""The router logits and attention weights that transformers' hooks collect from within a block.

The hooks stay once a call has asked for any such output, or for hidden states. They read a context variable, which
would break the graph, and append to lists whose lengths would give each block a graph of its own.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

# By the block's class. A checkpoint recomputes when nothing is asked for, and must get the graph that it first ran.
_ever_asked_for: dict[type, dict[str, None]] = defaultdict(dict)


@contextmanager
def collected_apart(kind: type) -> Iterator[None]:
    """Within it the hooks fill new lists, which the compiler can read. Their items then join those of the model."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    if collector is None or getattr(collector, "compiling", True):
        yield
        return
    asked_for = collector.get() or {}
    # The hook for hidden states counts those before it. It lies around the block, and so outside the graph.
    keys = [key for key, items in asked_for.items() if isinstance(items, list) and "hidden_states" not in key]
    _ever_asked_for[kind].update(dict.fromkeys(keys))
    apart: dict[str, list[object]] = {key: [] for key in _ever_asked_for[kind]}
    collector.compiling, collector.global_var = True, asked_for | apart
    try:
        yield
    finally:
        collector.compiling, collector.global_var = False, None
    for key in keys:
        asked_for[key] += apart[key]
