"""What `param.grad` is while the reduced gradient is sharded: a tensor of which this rank has only a range.

Note [Operations on a placeholder]: user code expects the full gradient, and a read on one rank must not start a
collective. Two kinds of operation need no other rank. Norms and finiteness are looked up, since backward has measured
them. An elementwise operation runs on a full-size tensor in which only this rank's range is valid, and only that range
of its result is kept. Every other operation raises, unless the rank happens to hold all of the gradient.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.distributed import ReduceOp, get_process_group_ranks, get_world_size

from dsbackend._torch_private import (
    allow_foreach,
    current_graph_task_id,
    make_wrapper_subclass,
    storage_id,
    tree_leaves,
    tree_map_only,
    version_of,
    without_subclass_dispatch,
)
from dsbackend.errors import UsageError
from dsbackend.sharding.layout import Span
from dsbackend.zero.operations import CASTS, is_pointwise, name_of, refuse_empty_operands

_SIZES = {"shape", "size", "dim", "ndim", "numel", "nelement", "len", "stride", "nbytes", "is_contiguous"}
_FREE = {"element_size", "get_device", "is_floating_point", "is_complex", "hash", "dir"}
# `Module.to` asks the first, and the compiler the others when it meets a parameter.
_FREE |= {"_has_compatible_shallow_copy_type", "_is_view", "is_inference", "is_neg", "is_conj", "is_pinned"}
_FREE |= {"storage_offset", "untyped_storage"}
_ALIASES = {"data", "detach", "detach_", "contiguous", "requires_grad_"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "squeeze", "unsqueeze"}

# What a tensor holds, in terms of the gradient whose norms are known: its form, and an operation, give the next form.
_FORMS = {
    ("gradient", "abs"): "abs",
    ("gradient", "square"): "square",
    ("abs", "square"): "square",
    ("gradient", "isnan"): "isnan",
    ("gradient", "isinf"): "isinf",
    ("gradient", "isfinite"): "isfinite",
    ("isfinite", "bitwise_not"): "not finite",
    ("isfinite", "logical_not"): "not finite",
}
# The reductions that follow from the gradient's 2-norm and largest magnitude.
_REDUCTIONS: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("gradient", "2-norm"): lambda norm, largest: norm.clone(),
    ("gradient", "inf-norm"): lambda norm, largest: largest.clone(),
    ("gradient", "any"): lambda norm, largest: largest != 0,
    ("abs", "2-norm"): lambda norm, largest: norm.clone(),
    ("abs", "max"): lambda norm, largest: largest.clone(),
    ("abs", "amax"): lambda norm, largest: largest.clone(),
    ("square", "sum"): lambda norm, largest: norm.square(),
    ("isnan", "any"): lambda norm, largest: largest.isnan(),
    ("isinf", "any"): lambda norm, largest: largest.isinf(),
    ("isfinite", "all"): lambda norm, largest: largest.isfinite(),
    ("not finite", "any"): lambda norm, largest: ~largest.isfinite(),
}


class GradientShards(Protocol):
    """Where an engine's gradients are, by the index of their parameter. Values here carry no loss scale."""

    def read(self, index: int) -> Tensor: ...

    def write(self, index: int, values: Tensor) -> None: ...

    def scale(self, indices: Sequence[int], factor: Tensor | float | None) -> None: ...

    def norms(self, index: int) -> Tensor | None: ...

    def measure(self, indices: Sequence[int]) -> None: ...

    def holders(self, index: int) -> Sequence[int]: ...


@dataclass(eq=False)
class Values:
    """This rank's range of one parameter's gradient, or of a tensor that was computed from it element by element."""

    param: weakref.ref[Tensor]
    span: Span
    is_complete: bool  # Whether every rank's range is the full tensor.
    shards: GradientShards  # A weak proxy.
    index: int
    copy: Tensor | None = None  # None while the values are those in the shard.
    copied_norms: Tensor | None = None
    form: str = "gradient"

    def read(self) -> Tensor:
        return self.shards.read(self.index) if self.copy is None else self.copy

    def norms(self) -> Tensor | None:
        """The full gradient's 2-norm and largest magnitude, if they are known."""
        return self.shards.norms(self.index) if self.copy is None else self.copied_norms

    def leave_shard(self) -> None:
        norms = self.norms()
        self.copied_norms = None if norms is None else norms.clone()
        self.copy = self.read()


class ShardedGrad(Tensor):
    """A placeholder for a gradient, or for a view of one. See Note [Operations on a placeholder]."""

    values_: Values
    full_shape: torch.Size  # Of all the values.
    key: tuple[Any, ...] | None  # The index that picks this tensor from them.
    own_shape: torch.Size
    origin: "ShardedGrad | None" = None  # The placeholder of which this is a view.
    incoming: Tensor | None = None  # What autograd has tried to add to it.

    @staticmethod
    def of(values: Values, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "ShardedGrad":
        param = values.param()
        with without_subclass_dispatch():
            # torch demands that a `grad` has its parameter's shape, which is empty while that is partitioned.
            seen_shape = param.shape if param is not None and not param.numel() else shape
        grad = make_wrapper_subclass(ShardedGrad, torch.Size(seen_shape), dtype, device)
        grad.values_ = values
        grad.full_shape = grad.own_shape = torch.Size(shape)
        grad.key = None
        return grad

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _SIZES:
            return func(torch.empty(args[0].own_shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
        if name in _FREE or (func.__name__ in ("__get__", "__set__") and name not in ("data", "copy_")):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        edited: list[Values] = []
        with torch.inference_mode(False), torch.no_grad():
            if name == "_amp_foreach_non_finite_check_and_unscale_":
                return _unscale(*args)
            if name.startswith("_foreach_"):
                result = _call_each(name.removeprefix("_foreach_"), args, kwargs, edited)
            else:
                result = _call(name, Tensor.copy_ if name == "copy_" else func, args, kwargs, edited)
            for shards, indices in _by_engine(edited):
                shards.measure(indices)
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A backward that bypasses the engine's forward is noticed only after its first gradient has been accumulated.
        if current_graph_task_id() != -1 and func in (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor):
            result = args[0] if func is torch.ops.aten.add_.Tensor else args[0].viewed(args[0].full_shape)
            result.incoming = args[1]
            return result
        _refuse(func.__name__)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGrad(size={tuple(self.own_shape)}, dtype={self.dtype}, device='{self.device}')"

    def viewed(self, shape: Sequence[int]) -> "ShardedGrad":
        view = ShardedGrad.of(self.values_, shape, self.dtype, self.device)
        view.origin = self
        return view

    def unsharded(self) -> Tensor:
        """A new tensor of the full shape, with zeros outside this rank's range."""
        own, span = self.values_.read(), self.values_.span
        full = own.new_zeros(self.full_shape)
        full.view(-1)[span.start : span.stop] = own
        return full

    def picked(self, full: Tensor) -> Tensor:
        return full if self.key is None else full[self.key]

    def own_range(self, picked: Tensor, full: Tensor | None = None) -> Tensor:
        """This rank's range of `full`, or of zeros, after `picked` has been put in this tensor's place."""
        if self.key is not None:
            full = picked.new_zeros(self.full_shape) if full is None else full
            full[self.key] = picked
        span = self.values_.span
        return (picked if self.key is None or full is None else full).reshape(-1)[span.start : span.stop].clone()


allow_foreach(ShardedGrad)  # So that torch clips with one call for all parameters.


def set_grad(param: Tensor, grad: Tensor) -> None:
    """Set `param.grad`, which torch refuses if the dtypes or shapes differ, as they do for a partitioned parameter."""
    with without_subclass_dispatch():
        data = param.data
        if grad.dtype != param.dtype:
            param.grad = data
            param.grad.data = grad  # One that is already there may change.
        elif grad.shape != param.shape:
            param.data = data.new_empty(()).expand(grad.shape)
            param.grad = grad
            param.data = data
        else:
            param.grad = grad


def _call(name: str, func: Any, args: Any, kwargs: dict[str, Any], edited: list[Values]) -> Any:
    """Run one operation, and add to `edited` what must be measured again."""
    grads = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ShardedGrad)]
    grad = grads[0]
    is_method = bool(args) and args[0] is grads[0]
    if is_method and (name in _ALIASES or (name == "copy_" and args[1] is grad)):
        return grad
    if is_method and name == "format":
        return repr(grad)
    if is_method and grad.key is None:
        if name in _RESHAPES and not any(isinstance(arg, torch.dtype) for arg in args):
            shaped = func(*tree_map_only(ShardedGrad, _on_meta, args), **kwargs)
            return grad.viewed(shaped.shape)
        if name == "getitem" and len(grads) == 1:
            return _index(grad, args[1])
        if (found := _look_up(grad, name, args[1:], kwargs)) is not None:
            return found
        if name.endswith("_") and _scale([grad], name, args[1:], kwargs):
            return grad
    if name in ("all_reduce", "broadcast") and _is_among_holders(grad, kwargs):
        # These ranks have the same gradient, so a collective of user code's own changes it only if it sums.
        if name == "all_reduce" and kwargs.get("op", ReduceOp.SUM) == ReduceOp.SUM:
            _call("mul_", Tensor.mul_, (grad, get_world_size(kwargs.get("group"))), {}, edited)
        return None
    if is_method and name in CASTS:
        return _cast(grad, func, args[1:], kwargs)

    if grad.own_shape.numel():
        refuse_empty_operands(name, args, kwargs)
    is_in_place = name.endswith("_") or name == "setitem" or kwargs.get("inplace")
    target = kwargs.get("out", (args[0] if args else grad) if is_in_place else None)
    is_complete = all(each.values_.is_complete for each in grads)
    is_elementwise = _is_elementwise(name, args, kwargs, grads)
    if isinstance(target, ShardedGrad) and (is_elementwise or is_complete):
        _edit(target, func, args, kwargs, edited)
        return target
    if target is None and is_elementwise and (computed := _compute(grad, name, func, args, kwargs)) is not None:
        return computed
    if is_complete or name.endswith("_like") or name.startswith("new_"):
        return _call_on_copies(grad, name, func, args, kwargs, edited)
    _refuse(name)


def _call_each(name: str, args: Any, kwargs: dict[str, Any], edited: list[Values]) -> list[Any]:
    """A foreach operation, on lists that may hold plain tensors too."""
    tensors = args[0]
    if all(isinstance(one, ShardedGrad) for one in tensors) and _scale(tensors, name, args[1:], kwargs):
        return list(tensors)
    func = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
    results = []
    for at in range(len(tensors)):
        own = [arg[at] if isinstance(arg, list | tuple) else arg for arg in args]
        is_plain = not any(isinstance(arg, ShardedGrad) for arg in own)
        results.append(func(*own, **kwargs) if is_plain else _call(name_of(func), func, own, kwargs, edited))
    return results


def _is_among_holders(grad: ShardedGrad, options: dict[str, Any]) -> bool:
    """Whether a collective with these options is a blocking one among ranks that shard this gradient."""
    is_known = options.get("op", ReduceOp.SUM) in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX, ReduceOp.MIN)
    if grad.values_.is_complete or grad.values_.copy is not None or options.get("async_op") or not is_known:
        return False
    ranks = get_process_group_ranks(options.get("group") or torch.distributed.group.WORLD)
    return set(ranks) <= set(grad.values_.shards.holders(grad.values_.index))


def _unscale(grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """The operation of `GradScaler.unscale_`."""
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
    _call_each("mul_", (grads, inv_scale.reshape(())), {}, [])


def _index(grad: ShardedGrad, key: Any) -> ShardedGrad:
    key = key if isinstance(key, tuple) else (key,)
    element = torch.empty((), dtype=torch.bool, device=grad.device)
    picked = element.expand(grad.full_shape)[key]
    result = grad.viewed(grad.full_shape)
    result.key, result.own_shape = key, picked.shape
    if picked.untyped_storage().data_ptr() != element.data_ptr():  # Advanced indexing copies.
        result.values_, result.origin = replace(grad.values_, copy=grad.values_.read(), copied_norms=None), None
    return result


def _look_up(grad: ShardedGrad, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A reduction over all elements, if it follows from the norms."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    dtype = options.pop("dtype", None)
    if name in ("norm", "linalg_vector_norm", "linalg_norm"):
        order = args[0] if args else options.pop("p", options.pop("ord", "fro"))
        if order == "fro" or name != "linalg_norm" or len(grad.own_shape) == 1:  # Else it is a matrix norm.
            name, args = {"fro": "2-norm", 2: "2-norm", math.inf: "inf-norm"}.get(order, name), args[1:]
    reduction = _REDUCTIONS.get((grad.values_.form, name))
    if reduction is None or args or options or (norms := grad.values_.norms()) is None:
        return None
    return reduction(*norms.to(grad.device, dtype))


def _factor_of(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | float | None:
    """The number by which an operation multiplies, if that is all that it does."""
    if name not in ("mul", "div") or len(args) != 1 or kwargs or isinstance(args[0], ShardedGrad):
        return None
    if isinstance(args[0], int | float) or (isinstance(args[0], Tensor) and not args[0].dim()):
        return args[0] if name == "mul" else 1 / torch.as_tensor(args[0], dtype=torch.float64)
    return None


def _scale(grads: Sequence[ShardedGrad], name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Zero gradients or multiply them by a number, if that is the operation. Their norms need no collective then."""
    factor = _factor_of(name[:-1], args, kwargs) if name.endswith("_") else None
    if (factor is None and name != "zero_") or any(g.key is not None or g.values_.copy is not None for g in grads):
        return False
    for shards, indices in _by_engine([grad.values_ for grad in grads]):
        shards.scale(indices, factor)
    return True


def _cast(grad: ShardedGrad, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    probe = _empty_like(grad)
    is_deepcopy = func is Tensor.__deepcopy__
    cast = probe.clone() if is_deepcopy else func(probe, *tree_map_only(ShardedGrad, _empty_like, args), **kwargs)
    if cast is probe or not isinstance(cast, Tensor):
        return grad if cast is probe else cast
    own = grad.values_.read()
    if cast.dtype != grad.dtype:
        own = own.to(cast.dtype).to(_widened(cast.dtype))
    norms = grad.values_.norms() if cast.is_floating_point() or cast.dtype == grad.dtype else None
    return _result(grad, own.to(cast.device), cast.dtype, grad.values_.form, norms)


def _edit(target: ShardedGrad, func: Any, args: Any, kwargs: dict[str, Any], edited: list[Values]) -> Any:
    full = target.unsharded()
    picked = target.picked(full)

    def operand(tensor: Tensor) -> Tensor:
        if isinstance(tensor, ShardedGrad):
            return picked if tensor is target else tensor.picked(tensor.unsharded())
        return tensor.to(picked.dtype) if tensor.dtype == target.dtype else tensor

    args, kwargs = tree_map_only(Tensor, operand, (args, kwargs))
    result = func(*args, **kwargs)
    if isinstance(result, torch.distributed.Work):
        result.wait()
    values = target.values_
    own = target.own_range(picked, full)
    if values.copy is None:
        values.shards.write(values.index, own)
        edited.append(values)
    else:
        values.copy, values.copied_norms = own, None
    return result


def _compute(grad: ShardedGrad, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> ShardedGrad | None:
    """An elementwise operation that is not in place. None if its result turns out to have another shape."""
    operands, options = tree_map_only(ShardedGrad, lambda each: each.picked(each.unsharded()), (args, kwargs))
    result = func(*operands, **options)
    if not isinstance(result, Tensor) or result.shape != grad.own_shape:
        return None
    form = grad.values_.form
    norms = grad.values_.norms()
    is_square = (name == "pow" and isinstance(args[-1], int | float) and args[-1] == 2) or (
        name == "mul" and len(args) == 2 and args[0] is args[1]
    )
    if norms is not None and form == "gradient" and (factor := _factor_of(name, args[1:], kwargs)) is not None:
        norms = (norms * factor).abs()
    elif not (form := _FORMS.get((form, "square" if is_square else name), "")):
        norms = None
    dtype = grad.dtype if result.dtype == _widened(grad.dtype) else result.dtype
    return _result(grad, grad.own_range(result), dtype, form, norms)


def _call_on_copies(
    grad: ShardedGrad, name: str, func: Any, args: Any, kwargs: dict[str, Any], edited: list[Values]
) -> Any:
    """An operation that needs only the shape, or any on gradients that this rank holds in full."""
    if name in ("all_reduce", "broadcast"):
        return _edit(grad, func, args, kwargs, edited)
    copies: list[tuple[Tensor, int]] = []

    def copy(each: ShardedGrad) -> Tensor:
        full = each.picked(each.unsharded()).to(each.dtype)
        if each.values_.copy is None:
            copies.append((full, version_of(full)))
        return full

    args, kwargs = tree_map_only(ShardedGrad, copy, (args, kwargs))
    result = func(*args, **kwargs)
    results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.layout is torch.strided]
    for full, version in copies:
        # An edit to the copy, now or later through a view, would not reach the gradient.
        if version_of(full) != version or any(storage_id(full) == storage_id(one) for one in results):
            _refuse(name)
    return result


def _result(like: ShardedGrad, own: Tensor, dtype: torch.dtype, form: str, norms: Tensor | None) -> ShardedGrad:
    values = replace(like.values_, copy=own, copied_norms=None if norms is None else norms.clone(), form=form)
    result = ShardedGrad.of(values, like.full_shape, dtype, own.device)
    result.key, result.own_shape = like.key, like.own_shape
    return result


def _is_elementwise(name: str, args: Any, kwargs: dict[str, Any], grads: Sequence[ShardedGrad]) -> bool:
    """Whether each element of the result needs only the same element of these gradients."""
    first = grads[0]
    if any(each.values_.param() is not first.values_.param() or each.full_shape != first.full_shape for each in grads):
        return False
    if name == "setitem":
        target, key, value = args
        if isinstance(key, ShardedGrad):  # A mask such as `grad.isnan()`, under which the count of elements is unknown.
            is_number = not isinstance(value, ShardedGrad) and torch.as_tensor(value).numel() == 1
            return is_number and target is first and _is_same_key(key.key, first.key)
        if isinstance(value, ShardedGrad):
            key = key if isinstance(key, tuple) else (key,)
            return len(grads) == 2 and target is first and first.key is None and _is_same_key(key, value.key)
        return len(grads) == 1
    if name == "where" and len(args) + len(kwargs) < 3:
        return False
    return is_pointwise(name.removesuffix("_")) and all(_is_same_key(each.key, first.key) for each in grads)


def _is_same_key(one: tuple[Any, ...] | None, other: tuple[Any, ...] | None) -> bool:
    if one is None or other is None or len(one) != len(other):
        return one is other
    return all(
        a is b or (isinstance(a, int | slice | list) and type(a) is type(b) and a == b)
        for a, b in zip(one, other, strict=True)
    )


def _by_engine(values: Sequence[Values]) -> list[tuple[GradientShards, list[int]]]:
    groups: dict[int, list[Values]] = defaultdict(list)
    for one in values:
        groups[id(one.shards)].append(one)
    return [(group[0].shards, [one.index for one in group]) for group in groups.values()]


def _widened(dtype: torch.dtype) -> torch.dtype:
    """Values are held in at least fp32, because fp16 gradients underflow without their loss scale."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _on_meta(grad: ShardedGrad) -> Tensor:
    return torch.empty(grad.own_shape, device="meta")


def _empty_like(grad: ShardedGrad) -> Tensor:
    return torch.empty(0, dtype=grad.dtype, device=grad.device)


def _refuse(name: str) -> NoReturn:
    raise UsageError(
        f"`{name}` needs values of a gradient that ZeRO has sharded over the ranks. `param.grad` takes elementwise "
        "edits, and gives its 2-norm, largest magnitude and finiteness, also after edits in place. For anything else, "
        "call deepspeed.utils.safe_get_full_grad(param) and safe_set_full_grad on every rank."
    )
