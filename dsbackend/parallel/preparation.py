"""What `initialize` does for a parallel model: choose the mesh, and put the model on it."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from dsbackend.config import Config
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh, set_current_mesh
from dsbackend.distributed.mpu_adapter import mesh_of
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.moe.placement import place_experts
from dsbackend.parallel.mpu import ModelParallelUnit
from dsbackend.parallel.tensor.auto.request import Request, request_of
from dsbackend.parallel.tensor.auto.splitting import Splitter
from dsbackend.parallel.tensor.foreign import describe_foreign_slices
from dsbackend.parallel.tensor.layers import ParallelLayer
from dsbackend.parallel.tensor.randomness import share_random_stream
from dsbackend.parallel.tensor.shards import restore_marks
from dsbackend.sharding.degrees import batch_ranks, dims_from_config
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import sharded_slot_of

_SPLIT_OVER = "_ds_split_over"  # On a model that has been split automatically: the ranks of its group.


class Parallelism:
    """Making one refuses what cannot run and leaves the model alone. Every rank makes one, and calls `apply`."""

    def __init__(self, model: nn.Module, config: Config, mpu: Any, device: torch.device) -> None:
        self._model = model
        request = request_of(model, config)
        self.mesh = mesh = _mesh_from_config(config, request, device) if mpu is None else mesh_of(mpu, device)
        self.mpu = ModelParallelUnit(mesh) if mpu is None and mesh.is_model_parallel else mpu
        self._is_automatic = request.size > 1
        self.batch_ranks = batch_ranks(config, mesh["dp"].size, request.size if mpu is None else 1)
        # DeepSpeed sums over a sequence's ranks only if it has made their groups, for which it needs both sizes.
        self.gradient_divisor = mesh["dp"].size if mpu is not None or config.data_parallel_size else mesh.data.size
        if mpu is not None:
            _check_mpu(config, request, mesh)

        restore_marks(model)
        built_on = _ranks_built_on(model)
        if built_on not in (None, mesh["tp"].global_ranks):
            raise ConfigError(
                f"The model's layers are split over the ranks {built_on}, but that is not this engine's "
                "tensor-parallel group. Give `initialize` the mpu, or the autotp_size, that they were built with."
            )
        self._has_our_layers = built_on is not None
        if mesh["tp"].size > 1:  # A stage may hold only plain layers of such a model.
            self._has_our_layers = any(
                control.all_gather_json(mesh["pp"], self._has_our_layers, "the search for parallel layers")
            )
        is_due = self._is_automatic and not self._has_our_layers
        self._splitter = Splitter(model, config.tensor_parallel, mesh) if is_due else None

    def apply(self, optimizer: Optimizer | None) -> None:
        model, mesh = self._model, self.mesh
        if mesh.is_model_parallel:
            set_current_mesh(mesh)
        tensor = mesh["tp"]
        if self._splitter:
            self._splitter.apply(optimizer)
            vars(model)[_SPLIT_OVER] = tensor.global_ranks
        whole_experts = place_experts(model, mesh)
        if tensor.size == 1:
            return
        if self._is_automatic or self._has_our_layers:
            _share_copies(model, tensor)
            share_random_stream(tensor)
        if self._is_automatic:
            _InputCheck(model, tensor)
        else:
            describe_foreign_slices(model, mesh, whole_experts)


def _mesh_from_config(config: Config, request: Request, device: torch.device) -> Mesh:
    world = Group.world(device)
    dims = dims_from_config(config, world.size, request.size)
    if request.ranks is not None and request.size > 1:
        chosen = sorted(
            {tuple(ranks) for ranks in control.all_gather_json(world, request.ranks, "the making of groups")}
        )
        dims = replace(dims, ranks=[rank for ranks in chosen for rank in ranks])
    return Mesh(dims, device)


def _check_mpu(config: Config, request: Request, mesh: Mesh) -> None:
    if request.size > 1 and mesh.dims.size(("pp", "sp")) > 1:
        raise UnsupportedError(
            "tensor_parallel.autotp_size does not combine with a pipeline or with sequence parallelism. Build the "
            "model from the layers in dsbackend.parallel, which do."
        )
    for key, given, unset, found in (
        ("tensor_parallel.autotp_size", request.size, 1, mesh["tp"].size),
        ("sequence_parallel_size", config.sequence_parallel_size, 1, mesh["sp"].size),
        ("data_parallel_size", config.data_parallel_size, None, mesh["dp"].size),
    ):
        if given not in (unset, found):
            raise config.error(key, given, f"But the mpu's group has {found} ranks. Make them agree, or leave it out.")


def _ranks_built_on(model: nn.Module) -> list[int] | None:
    for module in model.modules():
        if isinstance(module, ParallelLayer) and module.group:
            return module.group.global_ranks
        if _SPLIT_OVER in vars(module):
            return vars(module)[_SPLIT_OVER]
    return None


@torch.no_grad()
def _share_copies(model: nn.Module, group: Group) -> None:
    """Parameters that are not split start with the first rank's values, as they do across data-parallel ranks."""
    for name, param in model.named_parameters():
        is_own = spec_of(param).is_tensor_parallel
        if not (is_own or sharded_slot_of(param) or param.is_meta) and type(param) is nn.Parameter:
            values = param.detach().to(group.device, memory_format=torch.contiguous_format, copy=True)
            group.broadcast(values, f"the first values of {name}").wait()
            param.copy_(values)


class _InputCheck:
    """On the first forward, checks that the ranks were given the same batch. Otherwise they would train on a blend."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group = group
        self._handle = model.register_forward_pre_hook(self._check, prepend=True, with_kwargs=True)

    @torch.compiler.disable
    def _check(self, _model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        digest = 0
        for leaf in tree_leaves([args, [kwargs[name] for name in sorted(kwargs)]]):
            if isinstance(leaf, Tensor) and leaf.layout is torch.strided:
                as_bytes = leaf.detach().cpu().contiguous().view(-1).view(torch.uint8)
                digest = zlib.crc32(as_bytes.numpy().data, digest)
        if len(set(control.all_gather_json(self._group, digest, "the first forward"))) > 1:
            raise UsageError(
                f"The tensor-parallel ranks {self._group.global_ranks} were given different inputs. Shard the data by "
                "engine.mpu.get_data_parallel_rank() and get_data_parallel_world_size(), not by the global rank."
            )
        self._handle.remove()
