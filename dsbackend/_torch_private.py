"""The private names of torch that dsbackend relies on.

Any release of torch may change them, so they are used nowhere else. tests/test_torch_private.py pins what each must do,
and fails if another file uses one.
"""

import inspect
import json
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import cache, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd import Variable, forward_ad
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils.data.dataloader import _BaseDataLoaderIter

_TensorT = TypeVar("_TensorT", bound=Tensor)
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])

# Nested containers. These also know the types that libraries register, such as transformers' outputs.

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# Tensors and storages.

flatten_dense_tensors = _flatten_dense_tensors
unflatten_dense_tensors = _unflatten_dense_tensors
copying_cast = torch.ops.aten._to_copy.default  # What `__torch_dispatch__` sees of a `Tensor.to` that copies.
zero_all = torch._foreach_zero_  # One launch for a list of tensors.

# Within it, a tensor subclass's `__torch_function__` is not called.
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass
# The `__torch_function__` of a subclass that wants only `__torch_dispatch__`.
disabled_torch_function: Any = torch._C._disabled_torch_function_impl

CAN_SWAP_STORAGE_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # Older releases of torch cannot.
CAN_GUARD_STORAGE = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")  # Nor this.


def make_wrapper_subclass(
    cls: type[_TensorT], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _TensorT:
    """A tensor of a `__torch_dispatch__` subclass that has no memory of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def allow_foreach(cls: type[Tensor]) -> None:
    """Have `clip_grad_norm_` and its kin pass all tensors of this subclass to one foreach call, like plain ones."""
    _foreach_supported_types.append(cls)


def version_of(tensor: Tensor) -> int:
    """A counter that a tensor shares with its views, and that every change in place raises."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views, also while the storage has no memory."""
    return tensor.untyped_storage()._cdata


def storage_use_count(tensor: Tensor) -> int:
    """It rises by one with each tensor on that storage. Only differences between two calls have a meaning."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def _calibrate_use_count() -> int:
    """The count of a storage that has one tensor. If a view does not raise it, 0, so that no tensor seems alone."""
    tensor = torch.empty(2, device="cpu")
    alone = storage_use_count(tensor)
    return alone if storage_use_count(tensor[1:]) > alone else 0


_SOLE_USE_COUNT = _calibrate_use_count()


def is_sole_user_of_storage(tensor: Tensor) -> bool:
    """Whether no other tensor shares this one's memory, so that overwriting it changes nothing else."""
    return 0 < storage_use_count(tensor) <= _SOLE_USE_COUNT


def swap_storage_memory(first: Tensor, second: Tensor) -> None:
    """Exchange the memory of two storages. Each tensor and its views stay on their own storage."""
    first.untyped_storage()._swap_data_ptr_(second.untyped_storage())  # type: ignore[attr-defined]


def alias_storage_memory(tensor: Tensor, source: Tensor) -> None:
    """Free the memory of a tensor's storage, which then shows the contiguous `source`, until it is swapped again.

    The storage of `source` must not be resized meanwhile.
    """
    start = int(source.storage_offset()) * source.itemsize
    part = source.untyped_storage()[start : start + source.nbytes]
    tensor.untyped_storage()._swap_data_ptr_(part)  # type: ignore[attr-defined]


def set_storage_error(tensor: Tensor, message: str | None) -> None:
    """Have every read of a storage without memory raise `message`, or with None no longer, if `CAN_GUARD_STORAGE`."""
    if CAN_GUARD_STORAGE and message is None:
        torch._C._clear_storage_data_ptr_access_error_msg(storage_id(tensor))
    elif CAN_GUARD_STORAGE and message:
        torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)


# Fused attention that returns its log-sum-exp. Each backward takes (grad, query, key, value, out, log-sum-exp).

cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
CPU_FLASH_TAKES_GROUPED_HEADS = torch.__version__ >= "2.10"


def varlen_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[Any], window: tuple[int, int], scale: float
) -> tuple[Tensor, Tensor]:
    """On (tokens, heads, size) tensors. The log-sum-exp is (heads, tokens).

    `lengths` is (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), and `window` is as in flash-attn.
    """
    options = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    is_causal = window == (-1, 0)
    return torch.ops.aten._flash_attention_forward(query, key, value, *lengths, 0.0, is_causal, False, **options)[:2]


def varlen_flash_attention_backward(
    tensors: Sequence[Tensor], lengths: Sequence[Any], window: tuple[int, int], scale: float
) -> tuple[Tensor, ...]:
    options = {"scale": scale, "window_size_left": window[0], "window_size_right": window[1]}
    no_dropout = tensors[0].new_empty(2, dtype=torch.uint64), tensors[0].new_empty(0)
    return torch.ops.aten._flash_attention_backward(*tensors, *lengths, 0.0, window == (-1, 0), *no_dropout, **options)


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """On (batch, heads, tokens, size) tensors, with as many key heads as query heads."""
    operator = torch.ops.aten._scaled_dot_product_efficient_attention
    out, lse, *_ = operator(query, key, value, mask, True, 0.0, is_causal, scale=scale)
    return out, lse[..., : query.shape[2]]


def efficient_attention_backward(
    tensors: Sequence[Tensor], mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, ...]:
    *inputs, out, lse = tensors
    length = lse.shape[-1]
    padded = lse.new_full((*lse.shape[:-1], length + (0 if torch.version.hip else -length % 32)), torch.inf)
    padded[..., :length] = lse
    no_dropout = [torch.zeros((), dtype=torch.long, device="cpu")] * 2
    operator = torch.ops.aten._scaled_dot_product_efficient_attention_backward
    return operator(*inputs, mask, out, padded, *no_dropout, 0.0, [True, True, True, False], is_causal, scale=scale)[:3]


# Autograd.

next_sequence_number = torch.autograd._get_sequence_nr  # That of the next node that this thread makes.
current_graph_task_id = torch._C._current_graph_task_id  # -1 outside a backward.
current_autograd_node = torch._C._current_autograd_node  # In a hook on a leaf, the node that accumulates its gradient.
will_engine_execute_node = torch._C._will_engine_execute_node
preserve_version_counter = torch.autograd._unsafe_preserve_version_counter


def preserve_version_counters(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """The counters are read now, and set again when the block ends."""
    if torch.__version__ >= "2.7":
        return preserve_version_counter(tuple(tensors))
    stack = ExitStack()
    for tensor in tensors:
        stack.enter_context(preserve_version_counter(tensor))
    return stack


def sequence_number_of(node: Node) -> int:
    """Nodes that a thread makes later have higher numbers."""
    return node._sequence_nr()


def saved_tensors_of(node: Node) -> list[Tensor]:
    """What a node has saved for backward, without running an unpack hook. Older releases of torch show nothing."""
    try:
        fields = [getattr(node, name) for name in _saved_fields(type(node))]
    except RuntimeError:  # Its backward has run.
        return []
    return [data for saved in tree_leaves(fields) if isinstance(data := getattr(saved, "data", None), Tensor)]


@cache
def _saved_fields(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def call_at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call this during a backward. If that backward fails, the callback is dropped without being called."""
    Variable._execution_engine.queue_callback(callback)


def is_in_function_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """Those that `tensor.register_hook` has added."""
    return list((tensor._backward_hooks or {}).values())


def num_post_accumulate_grad_hooks(param: Tensor) -> int:
    return len(param._post_accumulate_grad_hooks or ())


def wrap_clipping(function: Callable[..., Any], wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Wrap what `clip_grad_norm_` or `clip_grad_value_` runs, also for a program that has imported it by name."""
    (body,) = function.__closure__ or ()  # Both are decorated to run without gradients.
    body.cell_contents = wrap(body.cell_contents)


# Operators and the compiler.

TorchDispatchMode = _python_dispatch.TorchDispatchMode


@cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an operator writes to. Collectives declare none, so all count."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if operator.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write)
    )


def compiler_disabled(function: _FunctionT, recursive: bool = True) -> _FunctionT:
    """`torch.compiler.disable`, without the second that it takes to import a compiler which the job may never use."""
    disabled = torch._disable_dynamo(function, recursive)  # It imports the compiler when it is first called.

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # The compiler must neither inline `call` into its caller's graph, nor then compile it by itself.
    vars(call)["_torchdynamo_disable"] = True
    frames: Any = torch._C._dynamo.eval_frame
    code = cast(Any, call).__code__
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(code, strategy)
    else:  # torch 2.6
        frames.skip_code(code)
    return cast(_FunctionT, call)


# torch's own method imports the compiler, only to disable it.
add_param_group = compiler_disabled(inspect.unwrap(Optimizer.add_param_group))


def compiler_settings(max_graphs: int) -> AbstractContextManager[None]:
    """Within it a function may have so many graphs, and a module that gains a hook gets a graph that runs the hook.

    Python's side effects within a checkpoint happen once, in forward, and in a torch that has the setting they do not
    break the graph.
    """
    from torch._dynamo import config

    settings = {"cache_size_limit": max(max_graphs, config.cache_size_limit), "skip_nnmodule_hook_guards": False}
    if hasattr(config, side_effects := "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        settings[side_effects] = True
    return config.patch(settings)


def mark_dynamic(tensor: torch.Tensor, dims: range) -> None:
    """A graph that takes the tensor is compiled for any size of these dimensions, unless its code needs a fixed one."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


def is_tracing() -> bool:
    """Whether tensors are fake now. Unlike `is_compiling`, it also holds while the compiler traces a backward."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def prefer_oldest_graph() -> None:
    """Of a function's graphs that fit a call, run the one compiled first. Before torch 2.10 it is the last one used."""
    getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", bool)(False)


def graph_break_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile(fullgraph=True)` raises for a function that would run without `fullgraph`."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError, exc.FailOnRecompileLimitHit


# Modules.

NormWithRunningStats = _NormBase  # The base of the batch and instance norms.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The table from which `module.weight` is read. A parameter that was registered as None has an entry too."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def own_children(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, it lists a child under each of its names. It is empty before `Module.__init__`."""
    return vars(module).get("_modules", {})


def set_own_children(module: nn.Module, table: dict[str, Any]) -> None:
    module._modules = table


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run before the module's forward, and those that run after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def call_override(module: nn.Module) -> Callable[..., Any] | None:
    """What `module(...)` runs in place of `default_call`. `Module.compile` sets it, and copies leave it out."""
    return module._compiled_call_impl


def set_call_override(module: nn.Module, call: Callable[..., Any] | None) -> None:
    module._compiled_call_impl = call


def default_call(module: nn.Module) -> Callable[..., Any]:
    """The module's forward with its hooks."""
    return module._call_impl


def module_converter() -> Callable[..., nn.Module]:
    """The method of all modules through which `to`, `half`, `to_empty` and their like change each tensor."""
    return nn.Module._apply


def set_module_converter(convert: Callable[..., nn.Module]) -> None:
    nn.Module._apply = convert  # type: ignore[method-assign]


def has_own_state_dict_loader(module: nn.Module) -> bool:
    """Whether a class from outside `torch.nn` decides how this module's entries of a state dict are loaded."""
    return not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")


def state_dict_without_overrides(module: nn.Module) -> dict[str, Any]:
    """What `state_dict(keep_vars=True)` would give if no module overrode that method. Hooks still run."""
    state: Any = OrderedDict()
    state._metadata = OrderedDict()
    _collect_state(module, state, "")
    return state


def _collect_state(module: nn.Module, state: Any, prefix: str) -> None:
    metadata = state._metadata[prefix[:-1]] = {"version": module._version}
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, True)
    module._save_to_state_dict(state, prefix, True)
    for name, child in module._modules.items():
        if child is not None:
            _collect_state(child, state, f"{prefix}{name}.")
    for hook in module._state_dict_hooks.values():
        replacement = hook(module, state, prefix, metadata)
        if replacement is not None and replacement is not state and not prefix:  # As in torch, only the root's counts.
            entries = dict(replacement)
            state.clear()
            state.update(entries)


# Optimizers and schedulers.

OPTIMIZER_UPDATE_METHODS = ("step", "_init_group")  # A subclass changes the update by overriding one of these.


def step_hooks(optimizer: Optimizer | None) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of an optimizer's step pre-hooks and post-hooks. With None, those that hold for all optimizers."""
    if optimizer is None:
        return _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    # A wrapper may not have called Optimizer's constructor.
    attributes = vars(optimizer)
    return attributes.get("_optimizer_step_pre_hooks", {}), attributes.get("_optimizer_step_post_hooks", {})


@contextmanager
def without_step_hooks(*optimizers: Optimizer) -> Iterator[None]:
    """Within it, neither their own step hooks run, nor those that hold for all optimizers."""
    hidden = [(table, table.copy()) for each in (None, *optimizers) for table in step_hooks(each) if table]
    try:
        for table, _ in hidden:
            table.clear()
        yield
    finally:
        for table, hooks in hidden:
            table.update(hooks)


def runs_own_step_hooks(step: _FunctionT) -> _FunctionT:
    """Keep torch from wrapping this `step` method in the code that runs the hooks."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


def mark_as_scheduler_wrapper(step: Callable[..., Any]) -> None:
    """A scheduler then leaves this `step` in place."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]


def is_scheduler_wrapper(step: Callable[..., Any]) -> bool:
    """Whether this is the wrapper that a scheduler puts around an optimizer's step, to notice that it was called."""
    return getattr(step, "_wrapped_by_lr_sched", False)


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Tell the schedulers that the optimizer has stepped. They warn if they step first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def last_learning_rates(scheduler: LRScheduler) -> list[Any]:
    """One for each group. It is empty for a subclass that does not record them, whose `get_last_lr` would raise."""
    return getattr(scheduler, "_last_lr", [])


# Process groups, devices and data loaders.


def default_process_group() -> dist.ProcessGroup:
    """Unlike `dist.group.WORLD`, it raises torch's own advice if there is none."""
    return dist.distributed_c10d._get_default_group()


def default_store() -> Any:
    """The job's key-value store. torch 2.6 does not have `ProcessGroup.get_group_store`."""
    return dist.distributed_c10d._get_default_store()


def dump_flight_recorders(with_entries: bool) -> list[dict[str, Any]]:
    """NCCL's recorder, and since torch 2.8 gloo's. Without the entries, it makes no call to the device."""
    names = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
    dumps = filter(None, (getattr(torch._C._distributed_c10d, name, None) for name in names))
    return [json.loads(dump(with_entries, False)) for dump in dumps]


def count_collectives(group: dist.ProcessGroup | None) -> int | None:
    """How many this rank has started in the group. Only the common backends count them."""
    try:
        return int(group._get_sequence_number_for_group()) if group else None  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return options._timeout if options else dist.default_pg_timeout


def call_when_initialized(device_module: ModuleType, callback: Callable[[], None]) -> None:
    """Call back once a device module such as `torch.cuda` is initialized, which may be now."""
    device_module._lazy_call(callback)


DataLoaderIterator = _BaseDataLoaderIter  # The base class of what `iter(loader)` returns.


def is_loader_worker_loop(function: object) -> bool:
    """Whether this is what a DataLoader's worker process runs, in torch or in torchdata's copy of it."""
    return getattr(function, "__name__", "") == "_worker_loop" and function.__module__.startswith("torch")
