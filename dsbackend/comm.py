"""`deepspeed.comm`: torch.distributed under DeepSpeed's names. The library itself uses `dsbackend.distributed`."""

import os
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import (
    P2POp,
    ProcessGroup,
    ReduceOp,
    all_gather,
    all_gather_object,
    all_reduce,
    all_to_all,
    barrier,
    batch_isend_irecv,
    broadcast,
    broadcast_object_list,
    destroy_process_group,
    gather,
    get_backend,
    get_global_rank,
    get_rank,
    get_world_size,
    irecv,
    is_available,
    is_initialized,
    isend,
    monitored_barrier,
    new_group,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)

from dsbackend.distributed.startup import init_distributed
from dsbackend.environment import discover

__all__ = [
    "P2POp",
    "ProcessGroup",
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "allgather_fn",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "destroy_process_group",
    "gather",
    "get_all_ranks_from_group",
    "get_backend",
    "get_global_rank",
    "get_local_rank",
    "get_rank",
    "get_world_group",
    "get_world_size",
    "has_all_gather_into_tensor",
    "has_reduce_scatter_tensor",
    "init_distributed",
    "irecv",
    "is_available",
    "is_initialized",
    "isend",
    "log_summary",
    "monitored_barrier",
    "mpi_discovery",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_fn",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]


# DeepSpeed gives the arguments of these three other names than torch does.


def all_gather_into_tensor(
    output_tensor: Tensor, tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> Any:
    """Concatenate every rank's tensor.

    Args:
        output_tensor: Receives the tensors in the order of the ranks.
        tensor: This rank's part.
        group: The process group. The default is all ranks.
        async_op: Whether to return before the operation is done.

    Returns:
        With `async_op`, the work to wait for; otherwise None.
    """
    return dist.all_gather_into_tensor(output_tensor, tensor, group, async_op)


def reduce_scatter_tensor(
    output_tensor: Tensor,
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Reduce a tensor over the ranks, and give each rank one part of the result.

    Args:
        output_tensor: Receives this rank's part.
        tensor: This rank's input, with one part for each rank.
        op: The reduction.
        group: The process group. The default is all ranks.
        async_op: Whether to return before the operation is done.

    Returns:
        With `async_op`, the work to wait for; otherwise None.
    """
    return dist.reduce_scatter_tensor(output_tensor, tensor, op, group, async_op)


def all_to_all_single(
    output: Tensor,
    tensor: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Send one part of a tensor to each rank, and receive one from each.

    Args:
        output: Receives the parts in the order of the ranks.
        tensor: The parts to send, along its first dimension.
        output_split_sizes: The rows to receive from each rank. By default the parts are equal.
        input_split_sizes: The rows to send to each rank. By default the parts are equal.
        group: The process group. The default is all ranks.
        async_op: Whether to return before the operation is done.

    Returns:
        With `async_op`, the work to wait for; otherwise None.
    """
    return dist.all_to_all_single(output, tensor, output_split_sizes, input_split_sizes, group, async_op)


allgather_fn, reduce_scatter_fn = all_gather_into_tensor, reduce_scatter_tensor


def has_all_gather_into_tensor() -> bool:
    """Return True, because every supported release of torch has it."""
    return True


def has_reduce_scatter_tensor() -> bool:
    """Return True, because every supported release of torch has it."""
    return True


def mpi_discovery(distributed_port: int = 29500, verbose: bool = True) -> None:
    """Fill in RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT from MPI, where they are unset.

    Args:
        distributed_port: The master port.
        verbose: Unused, because nothing is printed.
    """
    discover(distributed_port)


def get_local_rank() -> int:
    """Return this rank's number on its node."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_world_group() -> ProcessGroup | None:
    """Return the process group of all ranks, or None before there is one."""
    return dist.group.WORLD


def get_all_ranks_from_group(group: ProcessGroup | None = None) -> list[int]:
    """List the members of a process group.

    Args:
        group: The process group. The default is all ranks.

    Returns:
        Their global ranks.
    """
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def log_summary(show_straggler: bool = False) -> None:
    """Print, on rank 0, what `comms_logger` has measured. Every rank calls it.

    Args:
        show_straggler: Whether to add the time that was spent waiting for the slowest rank.
    """
    from dsbackend.observe import comms

    comms.log_summary(show_straggler)
