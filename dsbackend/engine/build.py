"""Building an engine's parts from a model and a config."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend.checkpoint.huggingface.meta_model import open_pretrained
from dsbackend.config.root import Config
from dsbackend.device.current import select_device
from dsbackend.device.memory import memory_for
from dsbackend.device.targets import Tier
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh, set_current_mesh
from dsbackend.engine import settings
from dsbackend.engine.agreement import check_same_config, check_same_model
from dsbackend.engine.auto_offload import AutoOffload
from dsbackend.engine.elastic_batch import micro_batch_and_accumulation
from dsbackend.engine.out_of_memory import MemoryAdvice
from dsbackend.engine.summary import log_config_warnings, log_summary
from dsbackend.errors import CheckpointError, ConfigError
from dsbackend.fp8.converted import unwrap_torchao_weights
from dsbackend.fused.transform import FusedKernels
from dsbackend.observe.observer import Observer
from dsbackend.offload.space import check_disk_space
from dsbackend.optim.factory import build_optimizer, build_scheduler
from dsbackend.optim.layout_hooks import LayoutHooks
from dsbackend.optim.members import group_of_each_parameter
from dsbackend.optim.sharded import ShardedOptimizer
from dsbackend.parallel.job_layout import choose_layout
from dsbackend.parallel.pipeline.stage import full_model_of
from dsbackend.patching.transform import JobDescription
from dsbackend.plan.footprint import Training, count_states, footprint_of
from dsbackend.transforms import apply_transforms, plan_transforms
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.build import RuntimeBuilder, check_parameters, retire_earlier_engines
from dsbackend.zero.memory_layouts import MemoryLayout, find_layouts
from dsbackend.zero.policy import Policy, optimizer_dtypes, zero_policy
from dsbackend.zero.runtime import Runtime
from dsbackend.zero.units import find_blocks


@dataclass(frozen=True)
class Parts:
    mesh: Mesh
    mpu: Any
    policy: Policy
    micro_batch_size: int
    accumulation: Accumulation
    runtime: Runtime
    basic_optimizer: Optimizer | None  # The user's, or the one that the config describes.
    sharded_optimizer: ShardedOptimizer | None
    lr_scheduler: Any
    observer: Observer
    memory_layouts: list[MemoryLayout]
    memory_advice: MemoryAdvice
    auto_offload: AutoOffload | None


def build_parts(
    model: nn.Module,
    config: Config,
    optimizer: Any,
    model_parameters: Iterable[Any] | None,
    lr_scheduler: Any,
    mpu: Any,
) -> Parts:
    """Check the job, transform the model and shard it. Every rank calls it, and the checks come before any change."""
    settings.apply_process_settings(config)
    world = Group.world(select_device())
    if world.rank == 0:
        log_config_warnings(config)
    check_same_config(config, world)
    with control.fail_together(world, "find the weights of its model", CheckpointError):
        open_pretrained(full_model_of(model), config.dsbackend.pretrained_path, world.rank == 0, {*model.parameters()})
    layout = choose_layout(model, config, mpu, world.device)
    mesh = layout.mesh
    plans = plan_transforms(model, JobDescription(config, mesh.dims, mesh.device, layout.sums_over_sequence))
    trains = optimizer is not None or bool(config.optimizer)
    micro_batch_size, accumulation_steps = micro_batch_and_accumulation(
        config, model, layout.batch_ranks, world.size, trains
    )
    policy = zero_policy(config, mesh.data.size, layout.gradient_divisor)
    loss_scaler = settings.loss_scaler(config, mesh)
    retire_earlier_engines(model, only_if_sharded=not trains and policy.stage < 3)
    optimizer = _choose_optimizer(model, config, optimizer, model_parameters)
    unwrap_torchao_weights(model, optimizer)
    lr_scheduler = _choose_scheduler(config, lr_scheduler, optimizer)
    groups = group_of_each_parameter(optimizer) if optimizer else {}
    check_same_model(model, groups, mesh)
    check_parameters(model, groups)
    observer = Observer(config, model, mesh.device, mesh.world.rank)

    mesh.connect()
    observer.watch_performance(model, mesh, takes_full_sequences=full_model_of(model) is not model)
    if mesh.is_model_parallel:
        set_current_mesh(mesh)
    memory_layouts = find_layouts(model.parameters(), mesh.device)
    changes = apply_transforms(model, plans, mesh, optimizer)
    observer.watch_experts(model, mesh.world)
    dtype_of = settings.prepare_model(model, config, mesh.device)
    for memory_layout in memory_layouts:
        memory_layout.check(dtype_of)
    accumulation = Accumulation(accumulation_steps, config.managed_gradient_accumulation, loss_scaler)
    training = Training(config, policy, mesh.dims, count_states(optimizer), accumulation_steps)
    training, auto_offload = _choose_offload(model, groups, training, mesh)
    memory_advice = MemoryAdvice(model, groups, training, mesh.device)
    with memory_advice:
        builder = RuntimeBuilder(model, dtype_of, training.policy, mesh, memory_for(mesh.device))
        runtime = builder.build(groups, accumulation, memory_layouts)
        options = (loss_scaler, config.gradient_clipping, optimizer_dtypes(config))
        sharded_optimizer = ShardedOptimizer(optimizer, builder, runtime, *options) if optimizer else None
    for memory_layout in memory_layouts:
        memory_layout.restore()
    if sharded_optimizer and memory_layouts:
        LayoutHooks(memory_layouts, sharded_optimizer)
    if mesh.world.rank == 0:
        log_summary(config, model, runtime, sharded_optimizer, changes.get(FusedKernels.name, {}))
    return Parts(
        mesh=mesh,
        mpu=layout.mpu,
        policy=training.policy,
        micro_batch_size=micro_batch_size,
        accumulation=accumulation,
        runtime=runtime,
        basic_optimizer=optimizer,
        sharded_optimizer=sharded_optimizer,
        lr_scheduler=lr_scheduler,
        observer=observer,
        memory_layouts=memory_layouts,
        memory_advice=memory_advice,
        auto_offload=auto_offload,
    )


def _choose_offload(
    model: nn.Module, groups: Mapping[Parameter, int], training: Training, mesh: Mesh
) -> tuple[Training, AutoOffload | None]:
    """Decide where the state lies in the first step, and check that the disk has room for its share."""
    options = training.config.dsbackend
    uses_disk = Tier.DISK in (training.policy.weight_target.tier, training.policy.state_target.tier)
    auto_offload = None
    if options.offloads_automatically:
        memory = memory_for(mesh.device)
        auto_offload = AutoOffload(options.offload_budget, memory)
        weights = sum(bucket.weights for bucket in footprint_of(find_blocks(model), groups, training).buckets)
        is_tight = control.all_reduce_flags(mesh.data, weights > auto_offload.budget / 2, 1, "automatic offload")
        training = training._replace(policy=auto_offload.first_policy(training.policy, weights_fit=not is_tight))
        memory.reset_peak()
    if uses_disk:
        needs: Counter[Path] = Counter()
        for target, nbytes in footprint_of(find_blocks(model), groups, training).by_target().items():
            if target.folder:
                needs[target.folder] += nbytes
        check_disk_space(needs, mesh.world)
    return training, auto_offload


def _choose_optimizer(
    model: nn.Module, config: Config, given: Any, parameters: Iterable[Any] | None
) -> Optimizer | None:
    if isinstance(given, ShardedOptimizer):
        given = given.optimizer  # From an earlier engine.
    if given is None and config.optimizer is None:
        return None
    if not hasattr(given, "param_groups"):
        parameters = list(model.parameters() if parameters is None else parameters)
        if given is None and config.optimizer:
            names = {param: name for name, param in model.named_parameters()}
            given = build_optimizer(config.optimizer.type, config.optimizer.params, parameters, names)
        elif callable(given):
            given = given(parameters)
    if not isinstance(given, Optimizer):
        raise ConfigError(
            f"The optimizer must be a torch.optim.Optimizer, or make one. It is a {type(given).__name__}."
        )
    return given


def _choose_scheduler(config: Config, given: Any, optimizer: Optimizer | None) -> Any:
    if optimizer is None:
        return None
    if given is not None:
        return given(optimizer) if isinstance(given, type) or not hasattr(given, "step") else given
    return build_scheduler(config.scheduler.type, config.scheduler.params, optimizer) if config.scheduler else None
