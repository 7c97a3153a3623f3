"""`initialize`, and the command-line flags that go with it."""

import argparse
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from dsbackend.config import load_config
from dsbackend.config.unfilled import check_filled
from dsbackend.distributed.startup import init_distributed
from dsbackend.engine.data import DeepSpeedDataLoader
from dsbackend.engine.engine import DeepSpeedEngine
from dsbackend.engine.preemption import check_preemption_dir
from dsbackend.errors import ConfigError
from dsbackend.optim.sharded import DeepSpeedOptimizer
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.zero.clients.patches import patch_clients
from dsbackend.zero.init import init_paused


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, DeepSpeedOptimizer | None, DeepSpeedDataLoader | None, Any]:
    """Wrap a model in an engine that trains it as the config says.

    Every rank calls it. The model is changed in place: it moves to this rank's device, takes the config's dtype, and at
    ZeRO stage 3 has its parameters sharded.

    Args:
        args: The parsed command line. Its `deepspeed_config` may name the config, and its `local_rank` is filled in.
        model: The module to train. A `PipelineModule` gets a `PipelineEngine`. Of a transformers model on the meta
            device, each rank reads its own part from the folder of its safetensors.
        optimizer: An optimizer, or a function that makes one from the parameters. It wins over the config's.
        model_parameters: The parameters, or parameter groups, for the config's optimizer or for that function.
        training_data: A dataset to make a data loader for.
        lr_scheduler: A scheduler, or a function that makes one from the optimizer. It wins over the config's.
        distributed_port: The master port, if the process group has to be started and MASTER_PORT is unset.
        mpu: An object with Megatron's getters for the process groups, or a `DeviceMesh`, if the model is parallel
            already.
        dist_init_required: If False, a process group must exist already.
        collate_fn: Turns a list of samples into a micro-batch, for the data loader.
        config: A dict, the path of a JSON file, or JSON in base64.
        mesh_param: The data-parallel and the sequence-parallel size, as a pair.
        config_params: An older name of `config`.

    Returns:
        The engine, its optimizer, its data loader and its scheduler. Each of the last three may be None.

    Raises:
        ConfigError: The config or an argument is invalid, or differs between ranks.
        UnsupportedError: The config switches on a feature that dsbackend lacks.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"initialize needs a torch.nn.Module as `model`, and got {type(model).__name__}.")
    if isinstance(model, DeepSpeedEngine):
        raise ConfigError("The model is an engine already. To start anew, pass its `module` to initialize.")
    settings = load_config(_config_source(args, config_params if config is None else config))
    check_filled(settings, has_optimizer=optimizer is not None, has_scheduler=lr_scheduler is not None)
    check_preemption_dir(settings, model)
    if mesh_param is not None:
        degrees = zip(("data_parallel_size", "sequence_parallel_size"), mesh_param, strict=True)
        settings = settings.model_copy(update=dict(degrees))
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    _reconcile_local_rank(args)
    with init_paused():
        if settings.dsbackend.layout:
            from dsbackend.engine.auto_layout import with_chosen_layout  # Other jobs need not load the planner.

            settings = with_chosen_layout(model, settings, optimizer, mpu)
        engine = _engine_class(model)(model, settings, optimizer, model_parameters, lr_scheduler, mpu)
    patch_clients(model)
    engine.collate_fn = collate_fn
    if engine.optimizer:
        engine.optimizer.engine_reference = weakref.ref(engine)
    if training_data is not None:
        engine._use_training_data(training_data)
    engine._resume_if_preempted()
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add DeepSpeed's flags, `--deepspeed` and `--deepspeed_config`, to a command-line parser.

    Args:
        parser: The script's parser. Pass what it parses to `initialize` as `args`.

    Returns:
        The same parser.
    """
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use: train with the engine")
    group.add_argument("--deepspeed_config", help="the JSON config file")
    group.add_argument("--deepscale", action="store_true", help="an old name of --deepspeed")
    group.add_argument("--deepscale_config", help="an old name of --deepspeed_config")
    return parser


def _engine_class(model: nn.Module) -> type[DeepSpeedEngine]:
    if not isinstance(model, PipelineModule):
        return DeepSpeedEngine
    from dsbackend.engine.pipeline import PipelineEngine  # Other jobs need not load the pipeline's executor.

    return PipelineEngine


def _config_source(args: Any, config: Any) -> Any:
    from_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if config is None and from_args is None:
        raise ConfigError("initialize has no config. Pass config=, or args with --deepspeed_config.")
    if config is not None and from_args is not None and config != from_args:
        raise ConfigError(f"initialize has two configs: config=, and --deepspeed_config {from_args}. Give one.")
    return from_args if config is None else config


def _reconcile_local_rank(args: Any) -> None:
    if not hasattr(args, "local_rank") or "LOCAL_RANK" not in os.environ:
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    if args.local_rank not in (None, -1, local_rank):
        raise ConfigError(f"args.local_rank is {args.local_rank}, but the launcher's LOCAL_RANK is {local_rank}.")
    args.local_rank = local_rank
