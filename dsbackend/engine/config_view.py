"""`DeepSpeedConfig`: a config under the attribute names that DeepSpeed gives it."""

import os
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch.distributed as dist

from dsbackend.config import Config, load_config
from dsbackend.config.root import BatchSizes
from dsbackend.config.section import keys_of
from dsbackend.config.zero import ZeroOptimization
from dsbackend.errors import UsageError
from dsbackend.log import logger
from dsbackend.observe.output import global_rank

_PATHS = {
    "_param_dict": "raw",
    "monitor_config": "monitors",
    "timers_config": "timers.throughput",
    "zero_optimization_stage": "zero_optimization.stage",
    "float16_config": "fp16",
    "bfloat16_config": "bf16",
    "fp16_enabled": "fp16.enabled",
    "bfloat16_enabled": "bf16.enabled",
    "torch_autocast_enabled": "torch_autocast.enabled",
    "activation_checkpointing_config": "activation_checkpointing",
    "flops_profiler_config": "flops_profiler",
    "tensor_parallel_config": "tensor_parallel",
    "use_node_local_storage": "checkpoint.use_node_local_storage",
    "load_universal_checkpoint": "checkpoint.load_universal",
}


class _ReadOnly:
    def __setattr__(self, name: str, value: Any) -> None:
        raise UsageError(
            f"Setting {name} here would have no effect. Change the config before `initialize`; for batch sizes there "
            "are also the engine's set_train_batch_size and set_train_micro_batch_size."
        )


class DeepSpeedZeroConfig(_ReadOnly):
    """A read-only view of a `zero_optimization` section. Each spelling of each key is an attribute.

    Args:
        **keys: The section's keys. They are checked as in a config.
    """

    def __init__(self, **keys: Any) -> None:
        settings = load_config({"zero_optimization": keys})
        if settings.zero_optimization.elastic_checkpoint:
            logger.warning("Elastic checkpointing is deprecated, and every checkpoint loads on any number of ranks.")
        self._show(settings.zero_optimization, keys)

    @classmethod
    def of(cls, settings: Config) -> "DeepSpeedZeroConfig":
        """Return the view of a loaded config's section."""
        view = cls.__new__(cls)
        written = settings.raw.get("zero_optimization")
        view._show(settings.zero_optimization, written if isinstance(written, Mapping) else {})
        return view

    def _show(self, section: ZeroOptimization, written: Mapping[str, Any]) -> None:
        for name, key in keys_of(ZeroOptimization).items():
            vars(self).update(dict.fromkeys((name, *key.aliases), getattr(section, name)))
        for name in ("offload_param", "offload_optimizer"):
            if written.get(name) is None and not getattr(section, name).is_on:
                vars(self)[name] = None
        if section.overlap_comm is None:
            vars(self)["overlap_comm"] = section.stage == 3


class DeepSpeedConfig(_ReadOnly):
    """A read-only view of a config. Its top-level keys are attributes, with the batch sizes solved.

    Args:
        config: A dict, the path of a JSON file, or JSON in base64.
        mpu: Gives the data-parallel size. Without it, the job's ranks do.
        batch_sizes: Sizes to use in place of the config's, such as a running engine's.
    """

    def __init__(
        self,
        config: dict[str, Any] | str | os.PathLike[str] | Config,
        mpu: Any = None,
        *,
        batch_sizes: BatchSizes | None = None,
    ) -> None:
        settings = load_config(config)
        optimizer = settings.optimizer
        scheduler = settings.scheduler
        num_ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
        if hasattr(mpu, "get_data_parallel_world_size"):
            num_replicas = mpu.get_data_parallel_world_size()
        else:
            num_replicas = num_ranks // settings.sequence_parallel_size
        total, micro, accumulation = batch_sizes or settings.batch_sizes(num_replicas)
        vars(self).update(
            {name: getattr(settings, name) for name in Config.model_fields},
            **{name: attrgetter(path)(settings) for name, path in _PATHS.items()},
            train_batch_size=total,
            train_micro_batch_size_per_gpu=micro,
            gradient_accumulation_steps=accumulation,
            world_size=total // (micro * accumulation),
            global_rank=global_rank(),
            zero_config=DeepSpeedZeroConfig.of(settings),
            zero_enabled=settings.zero_optimization.stage > 0,
            optimizer_name=optimizer.type.lower() if optimizer else None,
            optimizer_params=optimizer.params if optimizer else None,
            scheduler_name=scheduler.type if scheduler else None,
            scheduler_params=scheduler.params if scheduler else None,
        )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"dsbackend's DeepSpeedConfig does not have {name!r}. `_param_dict` has the whole config.")
