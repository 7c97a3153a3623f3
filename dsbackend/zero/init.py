"""`Init`: build a model that no rank could hold, by sharding each module as its constructor ends."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsbackend.config import load_config
from dsbackend.device.current import select_device
from dsbackend.device.memory import memory_for
from dsbackend.device.targets import target_of
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import current_mesh
from dsbackend.distributed.mpu_adapter import groups_of
from dsbackend.distributed.startup import init_distributed
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.patching.classes import subclasses_of
from dsbackend.patching.transformers import declared_fp32_names
from dsbackend.sharding.dims import DATA
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.clients.conversion_shapes import patch_conversion_shapes
from dsbackend.zero.clients.experts import patch_for_spread_experts
from dsbackend.zero.clients.patches import patch_clients
from dsbackend.zero.expert_init import OwnExperts
from dsbackend.zero.gather_on_use import gathering_on_use, in_use
from dsbackend.zero.gathered import GatheredParameters
from dsbackend.zero.partitioned import gather_during_init
from dsbackend.zero.policy import Sharding
from dsbackend.zero.precision import fp32_norm_weights, kept_in_fp32
from dsbackend.zero.registry import format_of
from dsbackend.zero.regroup import cast_sharded, regroup
from dsbackend.zero.tensor_defaults import OnDevice

_entered: list["Init"] = []


class Init(ContextDecorator):
    """Build a model with its parameters already partitioned for stage 3. Every rank enters the context.

    Each parameter is partitioned, with rank 0's values, as soon as its module's constructor ends. It gets `dtype` only
    then, so constructors compute buffers and other constants at their usual precision.

    Args:
        module: A model that is already built, to partition at once.
        data_parallel_group: The ranks to partition over. By default they are the data-parallel ranks.
        mem_efficient_linear: Not needed, because a linear layer keeps no gathered weight for its backward.
        remote_device: "cpu" or "nvme" offloads the shards, in place of the config's `offload_param`.
        pin_memory: Whether shards that `remote_device` puts on the host are pinned.
        config_dict_or_path: The job's config.
        config: The same, under its older name.
        enabled: If False, the context does nothing.
        dtype: The parameters' dtype. By default it is the config's, or fp16 if there is no config.
        mpu: The job's model-parallel unit, if it has one.
        sequence_data_parallel_group: The same as `data_parallel_group`.
        **unsupported: DeepSpeed's other arguments, each of which is refused if it is set.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: dict[str, Any] | str | Path | None = None,
        config: dict[str, Any] | str | Path | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        sequence_data_parallel_group: dist.ProcessGroup | None = None,
        **unsupported: Any,
    ) -> None:
        if given := [name for name, value in unsupported.items() if value]:
            raise UnsupportedError(f"dsbackend's zero.Init does not have {', '.join(given)}.")
        self.enabled = enabled
        self._contexts: list[ExitStack] = []
        self._experts: OwnExperts | None = None
        if not enabled:
            return
        source = config_dict_or_path or config
        settings = load_config(source or {})
        self.dtype = dtype or (getattr(torch, settings.model_dtype) if source else torch.float16)
        self._keep_in_fp32 = settings.data_types.keep_in_fp32_modules
        self._config = settings.zero_optimization
        offload = settings.zero_optimization.offload_param
        if remote_device not in (None, "none") and not str(remote_device).startswith("cuda"):
            if remote_device not in ("cpu", "nvme"):
                raise ConfigError(f'remote_device is {remote_device!r}. It should be "cpu", "nvme" or None.')
            offload = offload.model_copy(update={"device": remote_device, "pin_memory": pin_memory})
        self._target = target_of(offload, "offload_param", settings)

        patch_clients()
        patch_conversion_shapes()
        init_distributed()
        device = select_device()
        self._group = groups_of(mpu, device)[DATA]
        self._memory = memory_for(device)
        self._on_device = OnDevice(None, device)
        if process_group := data_parallel_group or sequence_data_parallel_group:
            self._group = Group(process_group, device)
        if settings.expert_parallel.enabled and (mpu is not None or self._group.size == dist.get_world_size()):
            patch_for_spread_experts()
            self._experts = OwnExperts(settings.expert_parallel.autoep_size, mpu, device)
        if module is not None:
            self._after_constructor(module, is_outermost=True)

    def __enter__(self) -> "Init":
        with ExitStack() as stack:
            if self.enabled:
                _entered.append(self)
                stack.callback(_entered.pop)
                if len(_entered) == 1:
                    stack.enter_context(_watching_constructors())
                    stack.enter_context(_watching_initializers())
                    stack.enter_context(_TensorDefaults())
                    stack.enter_context(gathering_on_use())
            self._contexts.append(stack.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        self._contexts.pop().__exit__(*error)

    def _after_constructor(self, module: nn.Module, is_outermost: bool) -> None:
        in_use.refuse_shared_memory(module.parameters(recurse=is_outermost))
        if self._experts:
            self._experts.cut(module.modules() if is_outermost else [module])
        kept: set[Tensor] = set()
        if is_outermost or declared_fp32_names(module, self.dtype):
            in_use.partition(everything=True)
            kept = kept_in_fp32(module, self._keep_in_fp32, self.dtype)
        if self.dtype.itemsize == 2 and (is_outermost or next(module.children(), None) is None):
            kept |= fp32_norm_weights(module)
        # A parent may have given new parameters to a child that was done.
        for name, param in module.named_parameters(recurse=is_outermost):
            weight_format = format_of(param, self._config)
            if weight_format and _awaits_sharding(param):
                dtype = weight_format.storage_dtype(param, torch.float32 if param in kept else self.dtype)
                label = f"{type(module).__name__}.{name}"
                # An Init that was given no mpu must not spread a tensor-parallel shard over the holders of others.
                mesh = current_mesh() if spec_of(param).shards else None
                group = mesh.data if mesh else self._group
                if self._experts and spec_of(param).expert_axis:
                    group = self._experts.holders
                control.checked_barrier(
                    group, f"zero.Init's sharding of {label}, a {dtype} tensor of shape {list(param.shape)}"
                )
                regroup([param], dtype, Sharding(weights=group), self._memory, self._target, label, 0, weight_format)
        for tensor in (*module.parameters(), *module.buffers()) if kept else ():
            if tensor in kept and tensor.dtype != torch.float32:
                if isinstance(tensor, nn.Parameter) and sharded_slot_of(tensor):
                    cast_sharded(tensor, torch.float32)
                else:
                    tensor.data = tensor.data.float()


class MiCS_Init(Init):
    """`Init`, under the name that programs with `mics_shard_size` use. It takes the same arguments.

    The model is built sharded over all data-parallel ranks. `initialize` then gives each shard group its copy.
    """


def _awaits_sharding(param: nn.Parameter) -> bool:
    """Experts that differ from rank to rank are left to `initialize`, which knows which ranks hold the same ones."""
    is_own_expert = vars(param).get("allreduce") is False and vars(param).get("group_name") != "ep_size_1"
    return not (sharded_slot_of(param) or param.is_meta or nn.parameter.is_lazy(param) or is_own_expert)


@contextmanager
def init_paused() -> Iterator[None]:
    """Suspend `Init` while an engine is made within it. The engine's own tensors are not the model's."""
    paused = Init(enabled=False)
    in_use.partition(everything=True)
    token = gather_during_init.set(None)
    _entered.extend([paused] if _entered else [])
    try:
        yield
    finally:
        gather_during_init.reset(token)
        if paused in _entered:
            _entered.remove(paused)


class _TensorDefaults(TorchFunctionMode):
    """The innermost `Init` alone decides where new tensors lie."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _entered[-1].enabled:
            return function(*args, **(kwargs or {}))
        return _entered[-1]._on_device.__torch_function__(function, types, args, kwargs)


@contextmanager
def _watching_initializers() -> Iterator[None]:
    """A parent's constructor sets its children's weights with `apply`, or builds them with `skip_init`."""
    plain_apply, plain_to_empty = nn.Module.apply, nn.Module.to_empty

    def apply(module: nn.Module, fn: Callable[[nn.Module], None]) -> nn.Module:
        if not _entered[-1].enabled or not _entered[-1]._config.override_module_apply:
            return plain_apply(module, fn)
        for child in module.children():
            child.apply(fn)
        # Initializers also reach one level down, as in `module.q_proj.weight`.
        nearby = [param for owner in (module, *module.children()) for param in owner.parameters(recurse=False)]
        with GatheredParameters(nearby, modifier_rank=0):
            fn(module)
        return module

    def to_empty(module: nn.Module, **options: Any) -> nn.Module:
        plain_to_empty(module, **options)
        if _entered[-1].enabled:
            _entered[-1]._after_constructor(module, is_outermost=True)
        return module

    nn.Module.apply, nn.Module.to_empty = apply, to_empty  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.apply, nn.Module.to_empty = plain_apply, plain_to_empty  # type: ignore[method-assign]


@contextmanager
def _watching_constructors() -> Iterator[None]:
    """Wrap the constructor of every module class, those that are defined meanwhile included."""
    originals: dict[type, Callable[..., None]] = {}
    under_way: list[nn.Module] = []

    def watch(kind: Any) -> None:
        original = vars(kind).get("__init__")
        if original is None or kind in originals:
            return

        @functools.wraps(original)
        def construct(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            if not _entered or any(module is other for other in under_way):
                original(module, *args, **kwargs)  # A base class's constructor.
                return
            under_way.append(module)
            experts = _entered[-1]._experts
            try:
                with experts.constructing(module) if experts else nullcontext():
                    original(module, *args, **kwargs)
            finally:
                under_way.pop()
            if _entered[-1].enabled:
                _entered[-1]._after_constructor(module, is_outermost=not under_way)

        originals[kind], kind.__init__ = original, construct

    def on_new_class(kind: Any, **kwargs: Any) -> None:
        super(nn.Module, kind).__init_subclass__(**kwargs)
        watch(kind)

    for kind in subclasses_of(nn.Module):
        watch(kind)
    nn.Module.__init_subclass__ = classmethod(on_new_class)  # type: ignore[assignment]
    try:
        yield
    finally:
        del nn.Module.__init_subclass__
        for kind, original in originals.items():
            if getattr(vars(kind)["__init__"], "__wrapped__", None) is original:
                kind.__init__ = original  # type: ignore[method-assign]
