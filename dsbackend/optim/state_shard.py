"""This rank's flat range of a tensor in `optimizer.state`, which user code edits as if it had the parameter's shape.

Pruning masks the moments, and restarts zero some of their rows. An elementwise operation takes this rank's range of
its other operands. An indexed edit runs on a full-size tensor, of which only this rank's range is valid and kept. A
reduction would cover one range and pass for all of them, so it raises.
"""

from typing import Any, NoReturn

from torch import Tensor

from dsbackend._torch_private import tree_leaves, without_subclass_dispatch
from dsbackend.errors import UsageError
from dsbackend.optim.state_view import StateView
from dsbackend.sharding.layout import Span
from dsbackend.zero.operations import CASTS, is_pointwise, name_of, refuse_empty_operands

_REDUCTIONS = {"norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm", "_foreach_max", "dist", "dot", "vdot"}
_REDUCTIONS |= {"sum", "nansum", "mean", "nanmean", "prod", "std", "var", "std_mean", "var_mean", "count_nonzero"}
_REDUCTIONS |= {"max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "nanmedian", "quantile"}
_REDUCTIONS |= {"topk", "kthvalue", "sort", "argsort", "cumsum", "histc", "histogram", "cosine_similarity"}
_SAME_RANGE = CASTS | {"data", "detach", "contiguous", "flatten", "ravel", "view", "reshape"}
# Where these put a value depends on its place in the full shape.
_BY_POSITION = {"setitem", "index_fill_", "index_copy_", "index_add_", "index_put_", "scatter_", "masked_scatter_"}
_BY_POSITION |= {"fill_diagonal_", "tril_", "triu_"}


class StateShard(StateView):
    """What is computed from it element by element is one too. A deep copy or a pickle of it is a plain tensor."""

    _full_shape: tuple[int, ...]
    _span: Span

    @classmethod
    def of(cls, tensor: Any, full_shape: tuple[int, ...], span: Span) -> "StateShard":
        """The same object becomes one."""
        tensor.__class__ = cls
        tensor._full_shape, tensor._span = full_shape, span
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_dispatch():
            kwargs = kwargs or {}
            if func.__name__ == "__set__" or (func.__name__ == "__get__" and name_of(func) != "data"):
                return func(*args, **kwargs)
            shard = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, StateShard))
            return shard._call(name_of(func), func, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(as_plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_plain(self).clone()

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_method = bool(args) and args[0] is self
        if name in ("max", "min") and isinstance(args[1] if len(args) > 1 else kwargs.get("other"), Tensor):
            name += "imum"
        if name in _REDUCTIONS or (name == "getitem" and is_method and not self._is_own_index(args[1])):
            _refuse(f"`{name}`")
        if is_method and name in _BY_POSITION and not (name == "setitem" and self._is_own_assignment(*args[1:])):
            full = self.new_zeros(self._full_shape)
            own = self._range_of(full).copy_(self)
            func(full, *args[1:], **kwargs)
            return self.copy_(own)
        is_elementwise = is_pointwise(name.removesuffix("_"))
        if is_elementwise:
            if self.numel():
                refuse_empty_operands(name, args, kwargs)
            first = args[:1] if name.endswith("_") else ()  # That one is written to.
            if first and not is_method and first[0].shape != self.shape:
                _refuse(f"`{name}`")
            args = (*first, *map(self._fitted, args[len(first) :]))
            kwargs = {key: value if key == "out" else self._fitted(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        is_range = (is_elementwise and not name.endswith("_") and "out" not in kwargs) or (
            is_method and name in _SAME_RANGE
        )
        if is_range and type(result) is Tensor and result.shape == self.shape:
            return StateShard.of(result, self._full_shape, self._span)
        return result

    def _fitted(self, operand: Any) -> Any:
        if isinstance(operand, StateShard) and operand._span[:2] != self._span[:2]:
            _refuse("An operation on two parameters' ranges")
        if not isinstance(operand, Tensor) or isinstance(operand, StateShard) or operand.shape in ((), self.shape):
            return operand
        return self._range_of(operand.expand(self._full_shape))

    def _range_of(self, full: Tensor) -> Tensor:
        return full.reshape(-1)[self._span.start : self._span.stop]

    def _is_own_assignment(self, key: Any, value: Any) -> bool:
        is_full = isinstance(value, Tensor) and not isinstance(key, Tensor) and value.shape not in ((), self.shape)
        return self._is_own_index(key) and not is_full

    def _is_own_index(self, key: Any) -> bool:
        """Whether it means all elements, or is a mask that was computed from this range."""
        if isinstance(key, Tensor):
            return key.dtype.itemsize == 1 and key.shape == self.shape
        return key is Ellipsis or (isinstance(key, slice) and key == slice(None))


def as_plain(value: Any) -> Any:
    """A plain tensor on the memory of a `StateShard`. Anything else passes as it is."""
    if type(value) is not StateShard:
        return value
    with without_subclass_dispatch():
        return value.data


def _refuse(use: str) -> NoReturn:
    raise UsageError(
        f"{use} needs values of optimizer state that ZeRO has sharded over the ranks. The state takes elementwise "
        "edits, and assignments such as `state[name][rows] = 0`. For anything else, call "
        "deepspeed.utils.safe_get_full_optimizer_state(param, name) on every rank."
    )
