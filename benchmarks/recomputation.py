"""What `dsbackend.recompute` keeps and what it costs, for the blocks of a Llama. Both are counts, and need no GPU."""

import argparse
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.harness.arguments import positive

aten = torch.ops.aten
_CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda grad, q, k, v, *_, **__: sdpa_backward_flop_count(grad, q, k, v)
    ),
}


class Counts(NamedTuple):
    kept_bytes: int  # What the blocks have allocated and still hold at the end of forward.
    operations: int  # Of all products and attention, in forward and backward.


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_counting = False
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = operator(*args, **(kwargs or {}))
        if self.is_counting:
            self.storages.update(_storages(outputs) - _storages((args, kwargs)))
        return outputs


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)}


def count(model: Any, ids: Tensor) -> Counts:
    """Run one forward and backward of a Llama."""
    allocations = _Allocations()
    blocks = model.model.layers
    blocks[0].register_forward_pre_hook(lambda *_: setattr(allocations, "is_counting", True))
    blocks[-1].register_forward_hook(lambda *_: setattr(allocations, "is_counting", False))
    with FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION) as operations:
        with allocations:
            hidden = model.model(ids, use_cache=False).last_hidden_state
        kept = sum(storage.nbytes() for storage in allocations.storages)
        hidden.sum().backward()
    return Counts(kept, operations.get_total_flops())


def main() -> None:
    from tests.blocks.jobs import build, tokens, transformed

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=positive, default=256, help="the proportions stay those of Llama 3 8B")
    width = parser.parse_args().width
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": 2}

    print("| Fused kernels | Mode | Activations kept | Extra operations, of full's | Of a plain step's |")
    print("|---|---|---|---|---|")
    for fused in (False, True):
        counts = {
            mode: count(transformed(build(**sizes).bfloat16(), recompute=mode, fused_kernels=fused), tokens(width))
            for mode in ("none", "selective", "full")
        }
        for mode in ("selective", "full"):
            kept = counts[mode].kept_bytes / counts["none"].kept_bytes
            plain = counts["none"].operations
            extra = counts[mode].operations - plain
            of_full = extra / (counts["full"].operations - plain)
            print(f"| {'Yes' if fused else 'No'} | {mode} | {kept:.0%} | {of_full:.0%} | {extra / plain:.0%} |")


if __name__ == "__main__":
    main()
