"""`tp_model_init`: asking for automatic tensor parallelism in code, in place of the config."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.distributed import ProcessGroup, get_process_group_ranks

from dsbackend.config import Config
from dsbackend.errors import ConfigError

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Request(NamedTuple):
    size: int
    dtype: torch.dtype | None = None
    ranks: list[int] | None = None  # Of this rank's group, if the user has chosen them.


def tp_model_init(
    model: AnyModule, tp_size: int, dtype: torch.dtype, config: Any = None, tp_group: ProcessGroup | None = None
) -> AnyModule:
    """Have `initialize` shard a model's layers, as `tensor_parallel.autotp_size` does.

    Args:
        model: The model, which is not changed until `initialize`.
        tp_size: The tensor-parallel degree.
        dtype: The dtype to train in. It must agree with the config's, if that is a 16-bit one.
        config: Not read. The config that counts is the one given to `initialize`.
        tp_group: This rank's tensor-parallel group. The default is a run of neighbouring ranks.

    Returns:
        The same model.
    """
    if not isinstance(tp_size, int) or tp_size < 1:
        raise ConfigError(f"tp_size is {tp_size!r}. It should be a whole number of ranks, 1 or more.")
    if tp_group is not None and tp_group.size() != tp_size:
        raise ConfigError(f"tp_size is {tp_size}, but tp_group has {tp_group.size()} ranks. Make them agree.")
    ranks = None if tp_group is None else get_process_group_ranks(tp_group)
    vars(model)["_ds_tensor_parallel_request"] = Request(tp_size, dtype, ranks)
    return model


def request_of(model: nn.Module, config: Config) -> Request:
    """What the config and `tp_model_init` ask for together. A size of 1 means no splitting."""
    size = config.tensor_parallel.autotp_size
    made = (vars(module).get("_ds_tensor_parallel_request") for module in model.modules())
    request = next(filter(None, made), None)
    if request is None:
        return Request(max(size, 1))
    if size not in (0, request.size):
        advice = f"But tp_model_init was given {request.size}. Make them agree."
        raise config.error("tensor_parallel.autotp_size", size, advice)
    if config.model_dtype != "float32" and request.dtype != getattr(torch, config.model_dtype):
        raise ConfigError(
            f"tp_model_init was given {request.dtype}, but the config trains in {config.model_dtype}. Make them agree."
        )
    return request
