"""This rank's flat range of a tensor in `optimizer.state`, which user code edits as if it had the parameter's shape.

Pruning masks the moments, and restarts zero some of their rows. Such an edit runs on a full-size tensor in which only
this rank's range is valid, and only that range is kept.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsbackend.errors import UsageError
from dsbackend.optim.state_view import StateView
from dsbackend.sharding.layout import Span


def _in_place(name: str, takes_index: bool = False) -> Callable[..., Any]:
    method = getattr(Tensor, name)

    def edit(self: "StateShard", *args: Any, **kwargs: Any) -> Any:
        if self._fits(*args) and (not takes_index or self._is_own_index(args[0])):
            return method(self, *args, **kwargs)
        full = self.new_zeros(self._full_shape)
        own = full.view(-1)[self._span.start : self._span.stop].copy_(self)
        method(full, *args, **kwargs)
        return Tensor.copy_(self, own)

    return edit


class StateShard(StateView):
    _full_shape: tuple[int, ...]
    _span: Span

    @classmethod
    def of(cls, view: Tensor, full_shape: tuple[int, ...], span: Span) -> "StateShard":
        shard = cls.around(view)
        shard._full_shape, shard._span = full_shape, span
        return shard

    mul_ = __imul__ = _in_place("mul_")
    add_ = __iadd__ = _in_place("add_")
    copy_ = _in_place("copy_")
    masked_fill_ = _in_place("masked_fill_")
    index_fill_ = _in_place("index_fill_", takes_index=True)
    __setitem__ = _in_place("__setitem__", takes_index=True)

    def __getitem__(self, key: Any) -> Tensor:
        if not self._is_own_index(key):
            raise UsageError(
                "This index needs values of optimizer state that ZeRO has sharded over the ranks. Assign to it, as in "
                "`state[name][rows] = 0`, or call deepspeed.utils.safe_get_full_optimizer_state on every rank."
            )
        return super().__getitem__(key)

    def _fits(self, *operands: Any) -> bool:
        return all(each.shape in ((), self.shape) for each in operands if isinstance(each, Tensor))

    def _is_own_index(self, key: Any) -> bool:
        """Whether it means all elements, or is a mask that was computed from this range."""
        if isinstance(key, Tensor):
            return key.dtype.itemsize == 1 and key.shape == self.shape
        return key is Ellipsis or (isinstance(key, slice) and key == slice(None))
