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
from dsbackend.engine.engine import DeepSpeedEngine
from dsbackend.engine.pipeline import PipelineEngine
from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.module import PipelineModule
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
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Put `model` under an engine. Returns it with its optimizer, data loader and scheduler, or None for each.

    `config` is a dict, a path or base64; `args.deepspeed_config` may give it instead. `optimizer` and `lr_scheduler`
    are objects or factories, and win over the config's. Every rank calls it, and the model is changed in place.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"initialize needs a torch.nn.Module as `model`, and got {type(model).__name__}.")
    if isinstance(model, DeepSpeedEngine):
        raise ConfigError("The model is an engine already. To start anew, pass its `module` to initialize.")
    settings = load_config(_config_source(args, config_params if config is None else config))
    check_filled(settings, has_optimizer=optimizer is not None, has_scheduler=lr_scheduler is not None)
    if mesh_param is not None:
        degrees = zip(("data_parallel_size", "sequence_parallel_size"), mesh_param, strict=True)
        settings = settings.model_copy(update=dict(degrees))
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    _reconcile_local_rank(args)
    engine_class: type[DeepSpeedEngine] = PipelineEngine if isinstance(model, PipelineModule) else DeepSpeedEngine
    with init_paused():
        engine = engine_class(model, settings, optimizer, model_parameters, lr_scheduler, mpu)
    engine.collate_fn = collate_fn
    if engine.optimizer:
        engine.optimizer.engine_reference = weakref.ref(engine)
    if training_data is not None:
        engine._use_training_data(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use: train with the engine")
    group.add_argument("--deepspeed_config", help="the JSON config file")
    group.add_argument("--deepscale", action="store_true", help="an old name of --deepspeed")
    group.add_argument("--deepscale_config", help="an old name of --deepspeed_config")
    return parser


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
