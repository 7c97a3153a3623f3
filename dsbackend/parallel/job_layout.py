"""Choosing a job's mesh, from its config or from the mpu that it was given."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from dsbackend.config import Config
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.distributed.mpu_adapter import mesh_of
from dsbackend.errors import ConfigError
from dsbackend.parallel.mpu import ModelParallelUnit
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.parallel.pipeline.stage import full_model_of
from dsbackend.parallel.tensor.auto.request import Request, request_of
from dsbackend.parallel.tensor.shards import ranks_sharded_over, restore_specs
from dsbackend.sharding.degrees import batch_ranks, dims_from_config
from dsbackend.sharding.dims import ParallelDims


@dataclass(frozen=True)
class JobLayout:
    mesh: Mesh
    mpu: Any  # The user's object with Megatron's getters, one of ours, or None if the job is only data parallel.
    batch_ranks: int  # The ranks that `train_batch_size` counts.
    sums_over_sequence: bool

    @property
    def gradient_divisor(self) -> int:
        return self.mesh["dp"].size if self.sums_over_sequence else self.mesh.data.size


def choose_layout(model: nn.Module, config: Config, mpu: Any, device: torch.device) -> JobLayout:
    """Make the mesh, and refuse degrees that do not fit the job or the model. Every rank calls it."""
    request = request_of(full_model_of(model), config)
    if mpu is None:
        mesh = _mesh_from_config(config, request, device)
    else:
        mesh = mesh_of(mpu, device)
        if isinstance(mpu, ModelParallelUnit) and request.size > mesh["tp"].size == 1 and mesh["sp"].size > 1:
            mesh = _with_tensor_axis(mesh, config, request.size)
            mpu = ModelParallelUnit(mesh)
        _check_mpu(config, request, mesh)
    restore_specs(model)
    built_on = ranks_sharded_over(model)
    if built_on not in (None, mesh["tp"].global_ranks):
        raise ConfigError(
            f"The model's layers are split over the ranks {built_on}, but that is not this engine's "
            "tensor-parallel group. Give `initialize` the mpu, or the autotp_size, that they were built with."
        )
    # DeepSpeed sums over a sequence's ranks only if it has made their groups, for which it needs both sizes.
    # A pipeline's loss is the mean of all its data ranks'.
    sums_over_sequence = (mpu is not None or config.data_parallel_size) and not isinstance(model, PipelineModule)
    needs_getters = isinstance(mpu, DeviceMesh) or (mpu is None and mesh.is_model_parallel)
    return JobLayout(
        mesh=mesh,
        mpu=ModelParallelUnit(mesh) if needs_getters else mpu,
        batch_ranks=batch_ranks(config, mesh["dp"].size, request.size if mpu is None or mesh["sp"].size > 1 else 1),
        sums_over_sequence=bool(sums_over_sequence),
    )


def _mesh_from_config(config: Config, request: Request, device: torch.device) -> Mesh:
    world = Group.world(device)
    dims = dims_from_config(config, world.size, request.size)
    if request.ranks is not None and request.size > 1:
        chosen = sorted(
            {tuple(ranks) for ranks in control.all_gather_json(world, request.ranks, "the making of groups")}
        )
        dims = replace(dims, ranks=[rank for ranks in chosen for rank in ranks])
    return Mesh(dims, device)


def _with_tensor_axis(mesh: Mesh, config: Config, tensor_size: int) -> Mesh:
    """For the mpu of `register_with_transformers`. Its sequence groups stay, since a data loader may have them."""
    sequence_size = mesh["sp"].size
    settings = config.model_copy(update={"sequence_parallel_size": sequence_size})
    num_replicas = dims_from_config(settings, mesh.world.size, tensor_size).size("dp")
    return Mesh(ParallelDims({"dp_shard": num_replicas, "tp": tensor_size, "ulysses": sequence_size}), mesh.device)


def _check_mpu(config: Config, request: Request, mesh: Mesh) -> None:
    for key, given, unset, found in (
        ("tensor_parallel.autotp_size", request.size, 1, mesh["tp"].size),
        ("sequence_parallel_size", config.sequence_parallel_size, 1, mesh["sp"].size),
        ("data_parallel_size", config.data_parallel_size, None, mesh["dp"].size),
    ):
        if given not in (unset, found):
            raise config.error(key, given, f"But the mpu's group has {found} ranks. Make them agree, or leave it out.")
