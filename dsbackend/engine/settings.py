"""Translating a config into what the engine's parts take."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from dsbackend.config import Config
from dsbackend.device.cuda import use_deterministic_libraries
from dsbackend.distributed.mesh import Mesh
from dsbackend.log import logger
from dsbackend.zero.loss_scale import LossScaler
from dsbackend.zero.policy import dtype_named
from dsbackend.zero.precision import fp32_adapters, fp32_norm_weights, kept_in_fp32, weight_buffers
from dsbackend.zero.stage3.leaves import mark_leaves_by_name, set_z3_leaf_modules


def autocast_dtype(config: Config, device: torch.device) -> torch.dtype | None:
    if not config.torch_autocast.enabled:
        return None
    return dtype_named(config.torch_autocast.dtype) or torch.get_autocast_dtype(device.type)


def loss_scaler(config: Config, mesh: Mesh) -> LossScaler:
    computes_in_fp16 = config.fp16.enabled or autocast_dtype(config, mesh.device) == torch.float16
    return LossScaler(config.fp16 if computes_in_fp16 else None, fails_at_minimum=config.zero_optimization.stage > 0)


def prepare_model(model: nn.Module, config: Config, device: torch.device) -> Callable[[Parameter], torch.dtype]:
    """Move and cast the buffers and mark the leaf modules. Returns what gives each parameter's dtype."""
    zero = config.zero_optimization
    dtype = getattr(torch, config.model_dtype)
    kept = kept_in_fp32(model, config.data_types.keep_in_fp32_modules, dtype)
    buffer_dtype = dtype_named(config.data_types.buffer_dtype)
    for buffer in model.buffers():
        wanted = torch.float32 if buffer in kept else buffer_dtype
        buffer.data = buffer.data.to(device, wanted if buffer.is_floating_point() else None)
    kept |= fp32_norm_weights(model) | fp32_adapters(model)

    def dtype_of(param: Tensor) -> torch.dtype:
        if dtype == torch.float32 or param.is_complex():
            return param.dtype
        return torch.float32 if param in kept else dtype

    for buffer, weight in weight_buffers(model):
        if buffer.is_floating_point() and buffer_dtype is None:
            buffer.data = buffer.data.to(dtype_of(weight))

    set_z3_leaf_modules(model, zero.leaf_module.classes, raise_if_not_found=False)
    mark_leaves_by_name(model, zero.leaf_module.names, zero.leaf_module.name_suffixes)
    return dtype_of


def apply_process_settings(config: Config) -> None:
    if config.log_level:
        logger.setLevel(config.log_level.upper())
    if config.disable_python_gc:
        gc.disable()
    if config.deterministic_mode:
        use_deterministic_libraries()
        torch.use_deterministic_algorithms(True)
