"""dsbackend: a drop-in replacement for DeepSpeed's training backend. Use it as `import dsbackend as deepspeed`.

Names load on first use, so this import is quick and does not import torch.
"""

from importlib import import_module
from typing import Any

from dsbackend.version import __version__

# The public names: where each is defined, as "module" or "module:attribute".
_EXPORTS = {
    "DeepSpeedConfig": "engine.config_view:DeepSpeedConfig",
    "DeepSpeedConfigError": "errors:ConfigError",
    "DeepSpeedDataLoader": "engine.data:DeepSpeedDataLoader",
    "DeepSpeedEngine": "engine.engine:DeepSpeedEngine",
    "DeepSpeedOptimizer": "optim.sharded:ShardedOptimizer",
    "DeepSpeedTransformerConfig": "fused.transformer_layer:DeepSpeedTransformerConfig",
    "DeepSpeedTransformerLayer": "fused.transformer_layer:DeepSpeedTransformerLayer",
    "OnDevice": "zero.tensor_defaults:OnDevice",
    "PipelineEngine": "engine.pipeline:PipelineEngine",
    "PipelineModule": "parallel.pipeline.module:PipelineModule",
    "add_config_arguments": "engine.initialize:add_config_arguments",
    "add_tuning_arguments": "optim.schedule_flags:add_tuning_arguments",
    "checkpointing": "checkpointing",
    "comm": "comm",
    "dist": "comm",
    "get_accelerator": "accelerator:get_accelerator",
    "init_distributed": "distributed.startup:init_distributed",
    "initialize": "engine.initialize:initialize",
    "install": "redirect:install",
    "log_dist": "utils:log_dist",
    "logger": "log:logger",
    "moe": "parallel.moe",
    "ops": "ops",
    "parallel": "parallel",
    "pipe": "pipe",
    "sequence": "parallel.sequence",
    "tp_model_init": "parallel.tensor.auto.request:tp_model_init",
    "utils": "utils",
    "zero": "zero",
}

__all__ = ["__version__", *_EXPORTS]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"dsbackend has no {name!r}. If DeepSpeed has, it is a part that dsbackend lacks.")
    module_name, _, attribute = _EXPORTS[name].partition(":")
    module = import_module(f"{__name__}.{module_name}")
    globals()[name] = getattr(module, attribute) if attribute else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
