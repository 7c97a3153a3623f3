"""DeepSpeed's long tail of engine accessors. None of them is part of the step."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from dsbackend._torch_private import call_override
from dsbackend.comm import get_local_rank
from dsbackend.config import Config
from dsbackend.config.offload import OffloadOptimizer, OffloadParam
from dsbackend.config.root import BatchSizes
from dsbackend.device.current import empty_cache
from dsbackend.distributed.mesh import Mesh
from dsbackend.engine.config_view import DeepSpeedConfig
from dsbackend.engine.data import DeepSpeedDataLoader, build_loader
from dsbackend.errors import ConfigError
from dsbackend.observe import Observer
from dsbackend.observe.flops import FlopsProfiler
from dsbackend.observe.monitors import MonitorMaster
from dsbackend.observe.timers import SynchronizedWallClockTimer
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.policy import Policy
from dsbackend.zero.runtime import Runtime


def _setting(path: str) -> Callable[["Accessors"], Any]:
    """Make a method that returns one value of the config."""

    def getter(self: "Accessors") -> Any:
        return attrgetter(path)(self.settings)

    getter.__doc__ = f"Return the config's `{path}`."
    return getter


class Accessors:
    """The engine's getters and setters, under DeepSpeed's names."""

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
        """The device that this rank computes on."""
        return self.mesh.device

    @property
    def local_rank(self) -> int:
        """This rank's number on its node."""
        return get_local_rank()

    @property
    def global_rank(self) -> int:
        """This rank's number in the job."""
        return self.mesh.world.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self.mesh.world.size

    @property
    def dp_world_size(self) -> int:
        """The number of replicas, each of which reads its own data."""
        return self.mesh["dp"].size

    @property
    def mp_world_size(self) -> int:
        """The tensor-parallel size times the pipeline-parallel size."""
        return self.mesh.world.size // self.mesh.data.size

    @property
    def data_parallel_group(self) -> ProcessGroup:
        """The process group over which ZeRO shards. It includes the sequence-parallel ranks."""
        return self.mesh.data.process_group

    seq_data_parallel_group = data_parallel_group  # Ours spans the sequence-parallel ranks already.

    def get_data_parallel_rank(self) -> int:
        """Return the number of this rank's replica."""
        return self.mesh["dp"].rank

    def get_tensor_parallel_rank(self) -> int:
        """Return this rank's number in its tensor-parallel group."""
        return self.mesh["tp"].rank

    get_model_parallel_rank = get_tensor_parallel_rank

    def get_sequence_parallel_group(self) -> ProcessGroup | None:
        """Return the ranks that share a sequence, or None without sequence parallelism."""
        return self.mesh["sp"].process_group if self.mesh["sp"].size > 1 else None

    seq_parallel_group = property(get_sequence_parallel_group)

    # Batches

    @property
    def micro_steps(self) -> int:
        """The number of micro-batches so far. Setting it also moves the next accumulation boundary."""
        return self._accumulation.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self._accumulation.seek(count, position=count % self._accumulation.steps)

    def train_batch_size(self) -> int:
        """Return the samples in one update, over all ranks."""
        return self._micro_batch_size * self._accumulation.steps * self.mesh["dp"].size

    def train_micro_batch_size_per_gpu(self) -> int:
        """Return the samples in one forward on one rank."""
        return self._micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        """Return the micro-batches in one update."""
        return self._accumulation.steps

    def managed_gradient_accumulation(self) -> bool:
        """Return whether the engine, and not user code, counts the micro-batches."""
        return self._accumulation.is_managed

    def get_batch_info(self) -> tuple[int, int, int]:
        """Return the total batch size, the micro-batch size and the accumulation steps."""
        return self.train_batch_size(), self._micro_batch_size, self._accumulation.steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the total batch size between two updates, by changing the accumulation steps.

        Args:
            train_batch_size: A multiple of the micro-batch size times the data-parallel size.
        """
        per_step = self._micro_batch_size * self.mesh["dp"].size
        if train_batch_size < 1 or train_batch_size % per_step:
            raise ConfigError(
                f"The batch size {train_batch_size} is not a multiple of {per_step}, the micro-batch size times the "
                "data-parallel ranks."
            )
        self._accumulation.set_steps(train_batch_size // per_step)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Change the micro-batch size. The accumulation steps stay, so the total batch size changes.

        Args:
            micro_batch_size: The samples that user code will pass to each forward.
        """
        if micro_batch_size < 1:
            raise ConfigError(f"The micro-batch size must be positive, and is {micro_batch_size}.")
        self._micro_batch_size = micro_batch_size

    def dataloader_drop_last(self) -> bool:
        """Return whether the engine's data loaders drop a last micro-batch that is too small."""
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
    ) -> DeepSpeedDataLoader:
        """Make a loader of this rank's micro-batches.

        Args:
            dataset: A dataset with `__getitem__` and `__len__`.
            batch_size: The samples in a micro-batch. The default is the engine's.
            route: "train" and "encode" shuffle the data; "eval" and "predict" keep its order.
            pin_memory: Whether batches are put in pinned memory, where there is an accelerator.
            data_sampler: Chooses this rank's samples, in place of a `DistributedSampler`.
            collate_fn: Turns a list of samples into a micro-batch. The default is the one given to `initialize`.
            num_local_io_workers: The number of worker processes. The default is 2.

        Returns:
            The loader.
        """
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
        """Return each parameter group's learning rate."""
        return [group["lr"] for group in self._groups()]

    def get_mom(self) -> list[Any]:
        """Return each parameter group's betas, or else its momentum."""
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._groups()]

    def get_global_grad_norm(self) -> Tensor | None:
        """Return the last update's gradient norm before clipping.

        Returns:
            A tensor on the device, which is inf if the update was skipped. Before the first update, None.
        """
        return self.sharded_optimizer.global_grad_norm if self.sharded_optimizer else None

    _global_grad_norm = property(get_global_grad_norm)

    def gradient_clipping(self) -> float:
        """Return the norm to which gradients are clipped; 0 means that they are not."""
        return self.sharded_optimizer.clip_grad if self.sharded_optimizer else self.settings.gradient_clipping

    def optimizer_name(self) -> str | None:
        """Return the config's optimizer type in lower case, or else the optimizer's class name."""
        if self.settings.optimizer:
            return self.settings.optimizer.type.lower()
        return type(self.basic_optimizer).__name__ if self.basic_optimizer else None

    def optimizer_params(self) -> dict[str, Any] | None:
        """Return the config's `optimizer.params`, or None."""
        return self.settings.optimizer.params if self.settings.optimizer else None

    def scheduler_name(self) -> str | None:
        """Return the config's `scheduler.type`, or None."""
        return self.settings.scheduler.type if self.settings.scheduler else None

    def scheduler_params(self) -> dict[str, Any] | None:
        """Return the config's `scheduler.params`, or None."""
        return self.settings.scheduler.params if self.settings.scheduler else None

    def _groups(self) -> list[dict[str, Any]]:
        return self.basic_optimizer.param_groups if self.basic_optimizer else []

    # Precision

    def fp16_enabled(self) -> bool:
        """Return whether the model runs in fp16."""
        return self.settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        """Return whether the model runs in bf16."""
        return self.settings.bf16.enabled

    def torch_autocast_enabled(self) -> bool:
        """Return whether the engine runs forward under `torch.autocast`."""
        return self._autocast_dtype is not None

    def torch_autocast_dtype(self) -> torch.dtype | None:
        """Return the dtype of that autocast, or None."""
        return self._autocast_dtype

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Return the dtypes of the model and of accumulated gradients."""
        model_dtype = getattr(torch, self.settings.model_dtype)
        return model_dtype, self._policy.sum_dtype(model_dtype)

    def postscale_gradients(self) -> bool:
        """Return the opposite of the config's `prescale_gradients`."""
        return not self.settings.prescale_gradients

    def initial_dynamic_scale(self) -> int:
        """Return the value at which a dynamic loss scale starts."""
        return 2**self.settings.fp16.initial_scale_power

    def loss_scale(self) -> float:
        """Return the configured loss scale. The current one is `optimizer.cur_scale`."""
        if self.settings.fp16.enabled:
            return self.settings.fp16.loss_scale
        return 1.0 if self.settings.bf16.enabled else 0.0

    def dynamic_loss_scale(self) -> bool:
        """Return whether the loss scale adapts to overflows."""
        return self.settings.fp16.enabled and self.settings.fp16.loss_scale == 0

    @property
    def communication_data_type(self) -> torch.dtype | None:
        """The dtype in which gradients are reduced."""
        return self._policy.reduce_dtype(getattr(torch, self.settings.model_dtype), self.mesh.data.size)

    # ZeRO

    def zero_optimization(self) -> bool:
        """Return whether the ZeRO stage is above 0."""
        return self.settings.zero_optimization.stage > 0

    def zero_optimization_stage(self) -> int:
        """Return the ZeRO stage."""
        return self.settings.zero_optimization.stage

    def zero_optimization_partition_gradients(self) -> bool:
        """Return whether gradients are sharded, as at stages 2 and 3."""
        return self.settings.zero_optimization.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        """Return whether parameters are sharded, as at stage 3."""
        return self.settings.zero_optimization.stage == 3

    def zero_offload_optimizer(self) -> OffloadOptimizer | None:
        """Return the config's `offload_optimizer` section, or None if it is off."""
        section = self.settings.zero_optimization.offload_optimizer
        return section if section.is_on else None

    def zero_offload_param(self) -> OffloadParam | None:
        """Return the config's `offload_param` section, or None if it is off."""
        section = self.settings.zero_optimization.offload_param
        return section if section.is_on else None

    def zero_cpu_offload(self) -> bool:
        """Return whether the config offloads optimizer state to host memory."""
        return self.settings.zero_optimization.offload_optimizer.device == "cpu"

    def zero_use_cpu_optimizer(self) -> bool:
        """Return whether the config offloads optimizer state, to host memory or to disk."""
        return self.settings.zero_optimization.offload_optimizer.is_on

    def zero_nvme_offload_optimizer(self) -> bool:
        """Return whether the config offloads optimizer state to disk."""
        return self.settings.zero_optimization.offload_optimizer.device == "nvme"

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Return whether the full model may be gathered to save it. Only at stage 3 must the config allow that.

        Accelerate also asks under tensor parallelism, and after a no the Trainer would save no model.
        """
        zero = self.settings.zero_optimization
        return zero.stage3_gather_16bit_weights_on_model_save or (zero.stage < 3 and self.mesh["tp"].size > 1)

    def empty_partition_cache(self) -> None:
        """Free idle buffers, and the weights that stage 3 keeps unsharded. Their next use brings them back."""
        self.runtime.drop_gathered()
        self.runtime.evict_persistent()
        self.runtime.trim()
        empty_cache(self.device)

    def autotp_size(self) -> int:
        """Return the config's `tensor_parallel.autotp_size`."""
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
        """Whether the module's call has been replaced, as `compile` does."""
        return call_override(self.module) is not None

    @property
    def monitor(self) -> MonitorMaster:
        """Writes events to the monitors that the config switches on."""
        return self._observer.monitor

    @property
    def timers(self) -> SynchronizedWallClockTimer:
        """The engine's named timers, to which user code may add its own."""
        return self._observer.timers

    @property
    def flops_profiler(self) -> FlopsProfiler | None:
        """The profiler that the config's `flops_profiler` drives. Only rank 0 has one."""
        return self._observer.flops_profiler

    def log_level(self) -> str | None:
        """Return the config's `log_level` as it was written, or None."""
        return self.settings.log_level and self.settings.raw["log_level"]

    def steps_per_print(self) -> int | None:
        """Return the number of updates between two lines of progress, or None."""
        return self.settings.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        """Return whether each step's times are printed."""
        return self.settings.wall_clock_breakdown

    def memory_breakdown(self) -> bool:
        """Return whether the memory after each phase is printed."""
        return self.settings.memory_breakdown

    dump_state = _setting("dump_state")
    amp_enabled = _setting("amp.enabled")
    autotuning_enabled = _setting("autotuning.enabled")
    curriculum_enabled_legacy = _setting("curriculum_learning.enabled")
    data_efficiency_enabled = _setting("data_efficiency.enabled")
    curriculum_learning_enabled = random_ltd_enabled = data_efficiency_enabled  # Both are parts of it.
    elasticity_enabled = _setting("elasticity.enabled")
    pld_enabled = _setting("progressive_layer_drop.enabled")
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
    zero_model_persistence_threshold = _setting("zero_optimization.stage3_model_persistence_threshold")
    zero_allgather_partitions = _setting("zero_optimization.allgather_partitions")
    zero_round_robin_gradients = _setting("zero_optimization.round_robin_gradients")
    zero_ignore_unused_parameters = _setting("zero_optimization.ignore_unused_parameters")
    zero_elastic_checkpoint = _setting("zero_optimization.elastic_checkpoint")
    zero_load_from_fp32_weights = _setting("zero_optimization.load_from_fp32_weights")
    zero_quantized_weights = _setting("zero_optimization.zero_quantized_weights")
    zero_quantized_nontrainable_weights = _setting("zero_optimization.zero_quantized_nontrainable_weights")
    zero_quantized_gradients = _setting("zero_optimization.zero_quantized_gradients")
    flops_profiler_module_depth = _setting("flops_profiler.module_depth")
    flops_profiler_top_modules = _setting("flops_profiler.top_modules")
    flops_profiler_detailed = _setting("flops_profiler.detailed")
    flops_profiler_output_file = _setting("flops_profiler.output_file")
    flops_profiler_recompute_fwd_factor = _setting("flops_profiler.recompute_fwd_factor")
    fp16_master_weights_and_gradients = _setting("fp16.fp16_master_weights_and_grads")
    bf16_master_weights_and_gradients = _setting("bf16.bf16_master_weights_and_grads")
    bf16_optimizer_states = _setting("bf16.bf16_optimizer_states")
