"""The guard on a partitioned parameter, which keeps it from passing for an empty tensor.

Stage 3 leaves a parameter with no elements, and torch would compute with those: a norm of 0, an average that never
moves, a file of empty weights. So while it is partitioned, a parameter's class is a subclass that sees every use of
it. A use of its values gathers it where that is safe, which is within a pass or `zero.Init`, and raises elsewhere. A
gathered parameter has its own class again, so the model's own operators and the compiler never meet the guard.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from dsbackend._torch_private import compiler_disabled, tree_leaves, tree_map_only, without_subclass_dispatch
from dsbackend.errors import UsageError
from dsbackend.patching.deepspeed_chat import is_saving_a_file_to_overwrite
from dsbackend.zero.placeholder import set_grad
from dsbackend.zero.weight_formats import is_wrapper_subclass

Gather = Callable[[Sequence[Tensor]], None]

# `zero.Init` sets this while it is entered.
gather_during_init: ContextVar[Gather | None] = ContextVar("gather_during_init", default=None)


class Owner(Protocol):
    """The bucket that holds a parameter's values."""

    label: str

    @property
    def is_in_pass(self) -> bool: ...

    def hold_in_pass(self) -> bool: ...

    def before_shard_access(self) -> None: ...


def _functions(*names: str) -> set[Callable[..., Any]]:
    return {getattr(owner, name) for owner in (Tensor, torch) for name in names if callable(getattr(owner, name, None))}


def _getters(*names: str) -> set[Callable[..., Any]]:
    return {getattr(Tensor, name).__get__ for name in names}


# These give a size. It is the full one where the parameter could be gathered. `numel` is not among them: other
# libraries take a `numel()` of 0 for the sign of a partitioned parameter.
_SIZES = _functions("size", "__len__") | _getters("shape")
# This is always the full one, because rules such as "decay only the matrices" go by it.
_DIMS = _functions("dim", "ndimension") | _getters("ndim")
# These give the same values in another tensor, or would.
_ALIASES = _functions("detach") | _getters("data")
_COPIES = _functions("to", "cpu", "cuda", "clone", "contiguous", "half", "bfloat16", "float", "double", "__deepcopy__")
_COPIES |= _functions("type_as", "pin_memory")
_VALUE_GETTERS = _getters("data", "T", "mT", "H", "mH", "real", "imag")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_LIKE = _functions("empty_like", "zeros_like", "ones_like", "full_like")
_RANDOM_LIKE = _functions("rand_like", "randn_like")
_HARMLESS = {
    torch.autograd.grad,
    torch.autograd.backward,
    *_functions("numel", "element_size", "stride", "storage_offset", "untyped_storage", "get_device", "type"),
    *_functions("is_floating_point", "is_complex", "is_contiguous", "is_pinned", "is_shared", "is_inference"),
    *_functions("nelement", "is_signed", "is_conj", "is_neg", "result_type", "new"),
    *_functions("requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *_functions("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "_has_compatible_shallow_copy_type"),
    *_functions("__repr__", "__format__", "__dir__", "__hash__"),
}


class _Origin(NamedTuple):
    param: Tensor
    is_alias: bool  # Otherwise it is a copy, and would have kept the values that the parameter had then.


class Partitioned(Tensor):
    """A partitioned parameter, or a tensor that was made from one without reading it, such as by `detach`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _SET_GRAD and _is_full_gradient(*args):
            return set_grad(*args)
        if func in _DIMS:
            return len(_on_meta(args[0]).shape)
        is_attribute = func.__name__ in ("__get__", "__set__") and func not in _VALUE_GETTERS and func != _SET_DATA
        if func in _HARMLESS or (is_attribute and func not in _SIZES):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        return _use(func, args, kwargs)

    # A quantized parameter's own methods would pass the guard by, and build a new parameter around the empty one.
    to, cpu, cuda = Tensor.to, Tensor.cpu, Tensor.cuda

    @property
    def __tensor_flatten__(self) -> NoReturn:
        """With this method, `Module.to` would swap a wrapper subclass for a copy even if nothing changes."""
        raise AttributeError("__tensor_flatten__")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if is_saving_a_file_to_overwrite():
            return saved_while_partitioned, ()
        _refuse("Saving or pickling", _origin_of(self).param)

    @property
    def ds_tensor(self) -> Tensor:
        """This rank's range of the parameter, which some libraries read and write themselves."""
        if "ds_tensor" not in vars(self):
            raise AttributeError("ds_tensor")
        _owner_of(self).before_shard_access()
        return vars(self)["ds_tensor"]

    @ds_tensor.setter
    def ds_tensor(self, shard: Tensor) -> None:
        vars(self)["ds_tensor"] = shard


class Unallocated(Tensor):
    """What `zeros_like` makes of a partitioned parameter: one element in the full shape, until it is first used.

    Optimizers such as Adagrad make their state in this way, and each rank goes on to keep only its range of it.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_dispatch():
            if func.__name__ == "__get__" and func not in _VALUE_GETTERS:
                return func(*args, **kwargs)
            for tensor in tree_leaves((args, kwargs)):
                if type(tensor) is Unallocated:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
                    tensor.__class__ = Tensor  # type: ignore[assignment]
        return func(*args, **kwargs)


@cache
def guarded_type(plain: type) -> type:
    """It has the name of `plain`, by which some libraries recognise a quantized parameter."""
    namespace = {"__module__": plain.__module__, "_ds_plain_type": plain}
    return type(plain.__name__, (Partitioned, plain), namespace)


def parameter_type(param: object) -> type:
    """The parameter's own class, whether or not it is partitioned now."""
    return getattr(type(param), "_ds_plain_type", type(param))


@compiler_disabled
def _use(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    origins = [_origin_of(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Partitioned)]
    missing = [param for param, _ in origins if isinstance(param, Partitioned)]
    gather = _gather_for(missing)
    if func in _SIZES and (gather or not missing):
        return func(_on_meta(args[0]), *args[1:], **kwargs)
    if (func in _LIKE or func in _RANDOM_LIKE) and args and isinstance(args[0], Partitioned):
        return _make_like(func, args[0], args[1:], kwargs)
    if not all(is_alias for _, is_alias in origins) or (missing and gather is None):
        return _use_without_values(func, args, kwargs, origins)
    if gather:
        gather([leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)])
    args, kwargs = tree_map_only(Partitioned, lambda alias: _origin_of(alias).param.data, (args, kwargs))
    return func(*args, **kwargs)


def _on_meta(tensor: Tensor) -> Tensor:
    param = _origin_of(tensor).param
    shape = vars(param).get("ds_shape")  # An alias may outlive its parameter's partitioning.
    return torch.empty(param.shape if shape is None else shape, device="meta")


def _make_like(func: Any, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """A new tensor in the parameter's full shape, which needs none of its values."""
    element, shape = tensor.new_empty(()), _on_meta(tensor).shape
    if func in _RANDOM_LIKE or kwargs.get("requires_grad"):
        return func(element.expand(shape), *args, **kwargs)
    result = func(element, *args, **kwargs).expand(shape).detach()
    result.__class__ = Unallocated
    return result


def _is_full_gradient(param: Tensor, grad: Tensor | None) -> bool:
    """torch would refuse it, because the parameter is empty."""
    return isinstance(grad, Tensor) and (grad.shape, grad.dtype) == (vars(param).get("ds_shape"), param.dtype)


def _gather_for(params: Sequence[Tensor]) -> Gather | None:
    if params and all(_owner_of(param).is_in_pass for param in params):
        return _hold_in_pass
    return gather_during_init.get() if params else None


def _hold_in_pass(tensors: Sequence[Tensor]) -> None:
    for param in partitioned_among(tensors):
        _owner_of(param).hold_in_pass()


def partitioned_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The partitioned parameters that these tensors are, or were made from."""
    params = (_origin_of(tensor).param for tensor in tensors if isinstance(tensor, Partitioned))
    return [param for param in params if isinstance(param, Partitioned)]


def _use_without_values(func: Any, args: Any, kwargs: dict[str, Any], origins: list[_Origin]) -> Any:
    """`Module.to` and `state_dict` pass parameters on unread. What they make is guarded in its turn."""
    param, is_alias = origins[0]
    with without_subclass_dispatch():
        if func in _SIZES and [*args[1:], *kwargs.values()] in ([], [0], [-1]):
            return func(*args, **kwargs)
        if func == _SET_DATA and args[0] is args[1]:
            return None
        if func == _SET_DATA and args[0] is param and not args[1].numel() and origins[-1].param is param:
            return func(*args)
        if func not in _ALIASES and func not in _COPIES and not _pads_by_nothing(func, args):
            _refuse(f"`{func.__self__.__name__ if func.__name__ in ('__get__', '__set__') else func.__name__}`", param)
        # A wrapper keeps its full shape, and would compute with the empty tensors within it.
        source = args[0]
        if isinstance(source, Partitioned) and is_wrapper_subclass(source):
            source = torch.empty(0, dtype=source.dtype, device=source.device)
        result = source.detach() if func.__name__ == "__deepcopy__" else func(source, *args[1:], **kwargs)
    if result is source:
        return args[0]
    if isinstance(args[0], Partitioned):
        result.__class__ = Partitioned
        result._ds_origin = _Origin(param, is_alias and func in _ALIASES)
    return result


def _pads_by_nothing(func: Any, args: Any) -> bool:
    """Such a call is a copy. transformers makes one when it ties an output layer that has a bias."""
    return func is torch.nn.functional.pad and not any(args[1])


def _origin_of(tensor: Tensor) -> _Origin:
    return vars(tensor).get("_ds_origin") or _Origin(tensor, is_alias=True)


def _owner_of(param: Tensor) -> Owner:
    return vars(param)["_ds_slot"].bucket


def saved_while_partitioned() -> NoReturn:
    """A pickle calls this in place of a tensor, so that a file that was never overwritten cannot be loaded."""
    raise UsageError(
        "This file was saved while ZeRO stage 3 had partitioned the parameters, and was not overwritten with their "
        "values. Take the weights from a checkpoint, with `dsbackend checkpoint merge`."
    )


def _refuse(use: str, param: Tensor) -> NoReturn:
    is_sharded = "ds_shape" in vars(param)
    which = f" of {_owner_of(param).label} with the shape {list(vars(param)['ds_shape'])}" if is_sharded else ""
    raise UsageError(
        f"{use} needs the values of a parameter{which}, but ZeRO stage 3 has partitioned it over the ranks. Use it "
        "within `with deepspeed.zero.GatheredParameters(params):` on every rank, with modifier_rank=0 to change it. "
        "To save the weights, call engine.save_16bit_model or engine.save_checkpoint."
    )
