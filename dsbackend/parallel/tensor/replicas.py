"""Making the ranks of a tensor-parallel group agree on all that is replicated: weights, random numbers and inputs."""

import zlib
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from dsbackend._torch_private import compiler_disabled
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError, UsageError
from dsbackend.parallel.linear import set_num_chunks
from dsbackend.parallel.tensor.auto.partial_gradients import sum_for_user_code
from dsbackend.parallel.tensor.auto.request import request_of
from dsbackend.parallel.tensor.foreign import describe_foreign_shards
from dsbackend.parallel.tensor.layers import ParallelLayer
from dsbackend.parallel.tensor.randomness import share_random_stream
from dsbackend.parallel.tensor.shards import ranks_sharded_over
from dsbackend.patching.probe import tensors_in
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.sharding.dims import ParallelDims
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import sharded_slot_of
from dsbackend.zero.regroup import replace_values

_NUM_CHUNKS = 4  # With `tp_overlap_comm`. One chunk of each collective has no product to hide behind.


class ReplicasPlan(NamedTuple):
    is_automatic: bool
    overlaps: bool


class TensorParallelReplicas(Transform[ReplicasPlan]):
    name = "tensor-parallel replicas"

    def plan(self, model: nn.Module, job: JobDescription) -> ReplicasPlan | None:
        if job.dims.size("tp") == 1:
            return None
        _check_same_grid(model, job.dims)
        return ReplicasPlan(request_of(model, job.config).size > 1, job.config.tensor_parallel.tp_overlap_comm)

    def apply(self, model: nn.Module, plan: ReplicasPlan, mesh: Mesh, optimizer: Optimizer | None) -> None:
        # A pipeline stage may hold only the plain layers of a model that has parallel ones.
        by_stage = control.all_gather_json(mesh["pp"], ranks_sharded_over(model), "the search for parallel layers")
        if any(by_stage):
            _broadcast_replicated(model, mesh)
            share_random_stream(mesh["tp"])
        for module in model.modules():
            if plan.overlaps and any(spec_of(param).shards for param in module.parameters(recurse=False)):
                set_num_chunks(module, _NUM_CHUNKS)
        if plan.is_automatic:
            _InputCheck(model, mesh["tp"])
            sum_for_user_code(model, mesh["tp"])
        else:
            describe_foreign_shards(model, mesh)


def _check_same_grid(model: nn.Module, dims: ParallelDims) -> None:
    """The layers would still compute, but a checkpoint would put their shards in the wrong places."""
    for layer in model.modules():
        if isinstance(layer, ParallelLayer) and layer.group:
            built = {axis.name: axis.size for axis in layer.grid if axis.group}
            if built != (given := {name: dims.sizes[name] for name in dims.resolve("tp") if dims.sizes[name] > 1}):
                raise ConfigError(
                    f"The model's layers were built on the tensor-parallel axes {built}, but this engine has {given}. "
                    "Give `initialize` the mpu that they were built with."
                )


@torch.no_grad()
def _broadcast_replicated(model: nn.Module, mesh: Mesh) -> None:
    """Copies of a parameter, or of a shard, start with the first rank's values, as across data-parallel ranks."""
    for name, param in model.named_parameters():
        spec = spec_of(param)
        on_grid = [axis for axis in spec.partial_axes if axis in mesh.dims.resolve("tp")]
        groups = [mesh[axis] for axis in on_grid] if spec.is_tensor_parallel else [mesh["tp"]]
        first_values = partial(_first_values, name, groups)
        if sharded_slot_of(param):
            if spec.is_tensor_parallel and groups:
                replace_values(param, first_values, mesh.data)
        elif groups and not param.is_meta and type(param) is nn.Parameter:
            param.copy_(first_values(param))


def _first_values(name: str, groups: list[Group], own: torch.Tensor) -> torch.Tensor:
    values = own.detach().to(groups[0].device, memory_format=torch.contiguous_format, copy=True)
    for group in groups:
        group.broadcast(values, f"the first values of {name}").wait()
    return values


class _InputCheck:
    """Checks in the first forward that the ranks have the same batch. Otherwise their sums would mix samples."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group = group
        self._handle = model.register_forward_pre_hook(self._check, prepend=True, with_kwargs=True)

    @compiler_disabled
    def _check(self, _model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        digest = 0
        for tensor in tensors_in([args, [kwargs[name] for name in sorted(kwargs)]]):
            if tensor.layout is torch.strided:
                as_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
                digest = zlib.crc32(as_bytes.numpy().data, digest)
        if len(set(control.all_gather_json(self._group, digest, "the first forward"))) > 1:
            raise UsageError(
                f"The tensor-parallel ranks {self._group.global_ranks} were given different inputs. Shard the data by "
                "engine.mpu.get_data_parallel_rank() and get_data_parallel_world_size(), not by the global rank."
            )
        self._handle.remove()
