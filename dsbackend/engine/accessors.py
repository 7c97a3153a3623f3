"""DeepSpeed's long tail of engine accessors. None of them is part of the step."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsbackend._torch_private import call_override
from dsbackend.comm import get_local_rank
from dsbackend.config import Config
from dsbackend.config.root import BatchSizes
from dsbackend.device.current import empty_cache
from dsbackend.distributed.mesh import Mesh
from dsbackend.engine.config_view import DeepSpeedConfig
from dsbackend.engine.data import build_loader
from dsbackend.errors import ConfigError
from dsbackend.observe import Observer
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.policy import Policy
from dsbackend.zero.runtime import Runtime


def _setting(path: str) -> Callable[[Any], Any]:
    """A method that returns one value of the config."""
    read = attrgetter(f"settings.{path}")
    return lambda engine: read(engine)


class Accessors:
    module: torch.nn.Module
    settings: Config
    mesh: Mesh
    runtime: Runtime
    basic_optimizer: Optimizer | None
    sharded_optimizer: ShardedOptimizer | None
    collate_fn: Any
    _policy: Policy
    _accumulation: Accumulation
    _observer: Observer
    _micro_batch_size: int
    _autocast_dtype: torch.dtype | None

    # Ranks

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def local_rank(self) -> int:
        return get_local_rank()

    @property
    def global_rank(self) -> int:
        return self.mesh.world.rank

    @property
    def world_size(self) -> int:
        return self.mesh.world.size

    @property
    def dp_world_size(self) -> int:
        return self.mesh["dp"].size

    @property
    def mp_world_size(self) -> int:
        return self.mesh.world.size // self.mesh.data.size

    @property
    def data_parallel_group(self) -> Any:
        return self.mesh.data.process_group

    seq_data_parallel_group = data_parallel_group  # Ours spans the sequence-parallel ranks already.

    def get_data_parallel_rank(self) -> int:
        return self.mesh["dp"].rank

    def get_tensor_parallel_rank(self) -> int:
        return self.mesh["tp"].rank

    get_model_parallel_rank = get_tensor_parallel_rank

    def get_sequence_parallel_group(self) -> Any:
        return self.mesh["sp"].process_group if self.mesh["sp"].size > 1 else None

    # Batches

    @property
    def micro_steps(self) -> int:
        return self._accumulation.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self._accumulation.seek(count, position=count % self._accumulation.steps)

    def train_batch_size(self) -> int:
        return self._micro_batch_size * self._accumulation.steps * self.mesh["dp"].size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation.steps

    def managed_gradient_accumulation(self) -> bool:
        return self._accumulation.is_managed

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self._micro_batch_size, self._accumulation.steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of accumulation steps, between two updates. The next micro-batch starts a window."""
        per_step = self._micro_batch_size * self.mesh["dp"].size
        if train_batch_size < 1 or train_batch_size % per_step:
            raise ConfigError(
                f"The batch size {train_batch_size} is not a multiple of {per_step}, the micro-batch size times the "
                "data-parallel ranks."
            )
        self._accumulation.set_steps(train_batch_size // per_step)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """The accumulation steps stay, so the total batch size changes."""
        if micro_batch_size < 1:
            raise ConfigError(f"The micro-batch size must be positive, and is {micro_batch_size}.")
        self._micro_batch_size = micro_batch_size

    def dataloader_drop_last(self) -> bool:
        return self.settings.dataloader_drop_last

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        """A loader of this rank's micro-batches."""
        return build_loader(
            dataset,
            batch_size=batch_size or self._micro_batch_size,
            rank=self.mesh["dp"].rank,
            num_replicas=self.mesh["dp"].size,
            route=route,
            pin_memory=pin_memory and self.device.type != "cpu",
            data_sampler=data_sampler,
            collate_fn=collate_fn or self.collate_fn,
            num_workers=num_local_io_workers,
            drop_last=self.settings.dataloader_drop_last,
        )

    # The optimizer

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._groups()]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._groups()]

    def get_global_grad_norm(self) -> Tensor | None:
        """The last update's gradient norm before clipping, on the device: inf if it was skipped, None at first."""
        return self.sharded_optimizer.global_grad_norm if self.sharded_optimizer else None

    _global_grad_norm = property(get_global_grad_norm)

    def gradient_clipping(self) -> float:
        return self.sharded_optimizer.clip_grad if self.sharded_optimizer else self.settings.gradient_clipping

    def optimizer_name(self) -> str | None:
        if self.settings.optimizer:
            return self.settings.optimizer.type.lower()
        return type(self.basic_optimizer).__name__ if self.basic_optimizer else None

    def optimizer_params(self) -> dict[str, Any] | None:
        return self.settings.optimizer.params if self.settings.optimizer else None

    def scheduler_name(self) -> str | None:
        return self.settings.scheduler.type if self.settings.scheduler else None

    def scheduler_params(self) -> dict[str, Any] | None:
        return self.settings.scheduler.params if self.settings.scheduler else None

    def _groups(self) -> list[dict[str, Any]]:
        return self.basic_optimizer.param_groups if self.basic_optimizer else []

    # Precision

    def fp16_enabled(self) -> bool:
        return self.settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self.settings.bf16.enabled

    def torch_autocast_enabled(self) -> bool:
        return self._autocast_dtype is not None

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return self._autocast_dtype

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes of the model and of accumulated gradients."""
        model_dtype = getattr(torch, self.settings.model_dtype)
        return model_dtype, self._policy.sum_dtype(model_dtype)

    def initial_dynamic_scale(self) -> int:
        return 2**self.settings.fp16.initial_scale_power

    def loss_scale(self) -> float:
        """As configured. The live scale is `optimizer.cur_scale`."""
        if self.settings.fp16.enabled:
            return self.settings.fp16.loss_scale
        return 1.0 if self.settings.bf16.enabled else 0.0

    def dynamic_loss_scale(self) -> bool:
        return self.settings.fp16.enabled and self.settings.fp16.loss_scale == 0

    @property
    def communication_data_type(self) -> torch.dtype | None:
        return self._policy.reduce_dtype(getattr(torch, self.settings.model_dtype), self.mesh.data.size)

    # ZeRO

    def zero_optimization(self) -> bool:
        return self.settings.zero_optimization.stage > 0

    def zero_optimization_stage(self) -> int:
        return self.settings.zero_optimization.stage

    def zero_optimization_partition_gradients(self) -> bool:
        return self.settings.zero_optimization.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.settings.zero_optimization.stage == 3

    def zero_offload_optimizer(self) -> Any:
        section = self.settings.zero_optimization.offload_optimizer
        return section if section.is_on else None

    def zero_offload_param(self) -> Any:
        section = self.settings.zero_optimization.offload_param
        return section if section.is_on else None

    def zero_cpu_offload(self) -> bool:
        return self.settings.zero_optimization.offload_optimizer.device == "cpu"

    def zero_use_cpu_optimizer(self) -> bool:
        return self.settings.zero_optimization.offload_optimizer.is_on

    def zero_nvme_offload_optimizer(self) -> bool:
        return self.settings.zero_optimization.offload_optimizer.device == "nvme"

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self.settings.zero_optimization.stage3_gather_16bit_weights_on_model_save

    def empty_partition_cache(self) -> None:
        """Free the weights that stage 3 keeps gathered in case they are needed again, and idle buffers."""
        self.runtime.drop_gathered()
        self.runtime.trim()
        empty_cache(self.device)

    def autotp_size(self) -> int:
        return self.settings.tensor_parallel.autotp_size

    # The config and logging

    @property
    def config(self) -> dict[str, Any]:
        """The config as it was given. It hides the module's own `config`, as in DeepSpeed."""
        return self.settings.raw

    @property
    def _config(self) -> DeepSpeedConfig:
        return DeepSpeedConfig(self.settings, batch_sizes=BatchSizes(*self.get_batch_info()))

    @property
    def is_compiled(self) -> bool:
        return call_override(self.module) is not None

    @property
    def monitor(self) -> Any:
        return self._observer.monitor

    @property
    def timers(self) -> Any:
        return self._observer.timers

    def steps_per_print(self) -> int | None:
        return self.settings.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self.settings.wall_clock_breakdown

    def memory_breakdown(self) -> bool:
        return self.settings.memory_breakdown

    dump_state = _setting("dump_state")
    log_level = _setting("log_level")
    gradient_predivide_factor = _setting("gradient_predivide_factor")
    zero_allow_untested_optimizer = _setting("zero_allow_untested_optimizer")
    zero_force_ds_cpu_optimizer = _setting("zero_force_ds_cpu_optimizer")
    fp16_auto_cast = _setting("fp16.auto_cast")
    use_node_local_storage = _setting("checkpoint.use_node_local_storage")
    load_universal_checkpoint = _setting("checkpoint.load_universal")
    flops_profiler_enabled = _setting("flops_profiler.enabled")
    flops_profiler_profile_step = _setting("flops_profiler.profile_step")
    tensor_parallel_config = _setting("tensor_parallel")
    zero_partial_offload = _setting("zero_optimization.offload_optimizer.ratio")
    zero_hpz_partition_size = _setting("zero_optimization.zero_hpz_partition_size")
    zero_reduce_scatter = _setting("zero_optimization.reduce_scatter")
    zero_overlap_comm = _setting("zero_optimization.overlap_comm")
    zero_contiguous_gradients = _setting("zero_optimization.contiguous_gradients")
    zero_reduce_bucket_size = _setting("zero_optimization.reduce_bucket_size")
    zero_allgather_bucket_size = _setting("zero_optimization.allgather_bucket_size")
    zero_sub_group_size = _setting("zero_optimization.sub_group_size")
    zero_max_live_parameters = _setting("zero_optimization.stage3_max_live_parameters")
    zero_max_reuse_distance = _setting("zero_optimization.stage3_max_reuse_distance")
    zero_prefetch_bucket_size = _setting("zero_optimization.stage3_prefetch_bucket_size")
    zero_param_persistence_threshold = _setting("zero_optimization.stage3_param_persistence_threshold")
