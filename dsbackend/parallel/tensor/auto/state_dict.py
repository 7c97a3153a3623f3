"""Keeping a rank's shard from passing for the full weight in `state_dict()`.

An automatically sharded model keeps its parameters' names, so `save_pretrained` on one rank would write a file of
shards without any error. Gathering them there would hang the job whenever only one rank calls `state_dict()`. So a
sharded entry has the full shape and holds the shard. It can be copied, moved, cast and loaded back, and any other use
raises.
"""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dsbackend._torch_private import copying_cast, disabled_torch_function, make_wrapper_subclass
from dsbackend.errors import UsageError
from dsbackend.parallel.tensor.shards import take
from dsbackend.sharding.layout import TensorShard
from dsbackend.zero.partitioned import Partitioned

_COPIES = (torch.ops.aten.detach.default, torch.ops.aten.clone.default, copying_cast)


def guard_state_dict(module: nn.Module, name: str, shard: TensorShard) -> None:
    """Guard the entry of the module's parameter `name`, and let `load_state_dict` take its full values too."""
    module.register_state_dict_post_hook(partial(_wrap_entry, name, shard))
    module.register_load_state_dict_pre_hook(partial(_unwrap_entry, name, shard))


class ShardedEntry(Tensor):
    local: Tensor
    __torch_function__ = disabled_torch_function

    @staticmethod
    def __new__(cls, local: Tensor, full_shape: tuple[int, ...]) -> "ShardedEntry":
        entry = make_wrapper_subclass(cls, torch.Size(full_shape), local.dtype, local.device)
        entry.local = local
        return entry

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation not in _COPIES:
            _refuse()
        return ShardedEntry(operation(args[0].local, *args[1:], **(kwargs or {})), args[0].shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor-parallel shard of a tensor of shape {list(self.shape)}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse()

    # These reach the memory without going through an operator.
    __reduce_ex__ = data_ptr = untyped_storage = numpy = tolist = _refuse


def _refuse() -> NoReturn:
    raise UsageError(
        "This entry of state_dict() is one rank's shard of a tensor-parallel weight or of a layer's experts "
        "(tensor_parallel.autotp_size, expert_parallel.autoep_size). For the full weights call "
        "engine.save_16bit_model(), or have every rank call state_dict() within "
        "dsbackend.parallel.gathered_slices(model.parameters()). For the shards, use named_parameters()."
    )


def _wrap_entry(name: str, shard: TensorShard, _module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    value = state.get(prefix + name)
    if value is not None and not isinstance(value, nn.Parameter | Partitioned) and value.shape == shard.local_shape:
        state[prefix + name] = ShardedEntry(value, shard.full_shape)


def _unwrap_entry(
    name: str, shard: TensorShard, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    value = state.get(prefix + name)
    param = module.get_parameter(name)
    if isinstance(value, ShardedEntry):
        state[prefix + name] = value.local
    elif isinstance(value, Tensor) and value.shape == shard.full_shape and param.shape == shard.local_shape:
        state[prefix + name] = take(value, shard)
