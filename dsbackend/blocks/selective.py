"""Selective recomputation: attention's outputs are kept, and those of the products that do half of the work.

Note [Selective recomputation without the compiler]: torch's own contexts give wrong gradients in two cases. They miss
a write to a kept product that has been reshaped, and after a kept attention with dropout the generator is behind, so
later masks differ. They also refuse a second backward. So they serve only compiled blocks, whose graphs have no writes
and carry their seeds. Elsewhere the modes below follow the same policy, and recompute whatever they no longer have.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from dsbackend._torch_private import (
    TorchDispatchMode,
    is_tracing,
    storage_id,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from dsbackend.device.current import default_generator

# By operator, the position of the operand that is a layer's weight. Batched products are attention's scores, which grow
# with the square of the length, so they are always recomputed.
_WEIGHT_POSITIONS = {"aten::mm": 1, "aten::addmm": 2, "aten::_scaled_mm": 1, "aten::_grouped_mm": 1}
_SAVE_NOTHING = ("aten::add.Tensor", "aten::view", "aten::_unsafe_view", "aten::detach")


class _Kind(Enum):
    PRODUCT = auto()
    ATTENTION = auto()
    OTHER = auto()


@cache
def _kind_of(operator: Any) -> _Kind:
    name = operator.name()
    if name in _WEIGHT_POSITIONS:
        return _Kind.PRODUCT
    is_attention = "attention" in name or "flash_attn" in name
    return _Kind.ATTENTION if is_attention and not written_arguments(operator) else _Kind.OTHER


class _Policy:
    """Recomputes a product only if, up to and with it, at most half of the products' operations are recomputed."""

    def __init__(self) -> None:
        self._credit = 0  # The operations for each token that have been kept, less those that will be recomputed.

    def keeps(self, operator: Any, args: Sequence[Any]) -> bool:
        kind = _kind_of(operator)
        if kind is not _Kind.PRODUCT:
            return kind is _Kind.ATTENTION
        inputs, outputs = args[_WEIGHT_POSITIONS[operator.name()]].shape[-2:]
        is_kept = bool(inputs * outputs > self._credit)
        self._credit += inputs * outputs if is_kept else -inputs * outputs
        return is_kept


def selective_contexts() -> tuple[Any, Any]:
    """A checkpoint's `context_fn`. See Note [Selective recomputation without the compiler]."""
    if is_tracing():
        return _traced_contexts()
    kept: dict[int, _Kept] = {}
    return _Keeping(kept), _Reusing(kept)


def _traced_contexts() -> tuple[Any, Any]:
    policies: dict[bool, _Policy] = defaultdict(_Policy)

    def choose(context: Any, operator: Any, /, *args: Any, **_: Any) -> CheckpointPolicy:
        # FP8's largest magnitude is one number, for which a whole tensor is read.
        is_kept = operator is torch.ops.aten.linalg_vector_norm.default or policies[context.is_recompute].keeps(
            operator, args
        )
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(choose)


class _Kept(NamedTuple):
    operator: Any
    outputs: Any
    storages: set[int]
    generator: torch.Generator | None  # That of an attention's dropout,
    generator_state: Tensor | None  # and its state afterwards.


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, kept: dict[int, _Kept]) -> None:
        super().__init__()
        self._kept = kept  # By the count of products and attentions so far.
        self._count = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled part of the block, such as flex attention, stays compiled and is recomputed as a whole."""
        return True

    def __enter__(self) -> Any:
        self._count = 0
        return super().__enter__()


class _Keeping(_Mode):
    def __init__(self, kept: dict[int, _Kept]) -> None:
        super().__init__(kept)
        self._policy = _Policy()
        self._ends_with_product = False

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        outputs = operator(*args, **kwargs)
        if operator.name() not in _SAVE_NOTHING:
            self._ends_with_product = operator.name() in ("aten::mm", "aten::addmm")
        if _kind_of(operator) is _Kind.OTHER:
            for position, name in written_arguments(operator):
                self._forget(args[position] if position < len(args) else kwargs.get(name))
            return outputs
        self._count += 1
        if self._policy.keeps(operator, args):
            generator = default_generator(args[0].device) if _kind_of(operator) is _Kind.ATTENTION else None
            aliases = tree_map_only(Tensor, Tensor.detach, outputs)
            state = generator.get_state() if generator else None
            self._kept[self._count] = _Kept(operator, aliases, _storages_of(aliases), generator, state)
        return outputs

    def __exit__(self, *error: Any) -> None:
        if self._ends_with_product:
            self._kept.pop(self._count, None)  # Recomputation stops once it has the operands of the last product.
        super().__exit__(*error)

    def _forget(self, written: Any) -> None:
        storages = _storages_of(written)
        for count in [count for count, kept in self._kept.items() if kept.storages & storages]:
            del self._kept[count]


class _Reusing(_Mode):
    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _kind_of(operator) is not _Kind.OTHER:
            self._count += 1
            if (kept := self._kept.pop(self._count, None)) and kept.operator is operator:
                if kept.generator and kept.generator_state is not None:
                    kept.generator.set_state(kept.generator_state)
                return kept.outputs
        return operator(*args, **(kwargs or {}))


def _storages_of(value: Any) -> set[int]:
    return {storage_id(leaf) for leaf in tree_leaves(value) if type(leaf) is Tensor and leaf.layout is torch.strided}
