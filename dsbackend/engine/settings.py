"""Translating a config into what the engine's parts take."""

import gc
import os
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from dsbackend.config import Config
from dsbackend.device.targets import DEVICE, target_of
from dsbackend.distributed.mesh import Mesh
from dsbackend.log import logger
from dsbackend.optim.sharded import OptimizerDtypes
from dsbackend.sharding.degrees import check_node_size
from dsbackend.zero.loss_scale import LossScaler
from dsbackend.zero.policy import Policy
from dsbackend.zero.precision import dtype_named, fp32_adapters, fp32_norm_weights, kept_in_fp32, weight_buffers
from dsbackend.zero.stage3.leaves import mark_leaves_by_name, set_z3_leaf_modules


def zero_policy(config: Config, num_data_ranks: int, gradient_divisor: int | None = None) -> Policy:
    """Gradients are averaged over the data-parallel ranks, unless some of those share samples and so add up."""
    zero = config.zero_optimization
    return Policy(
        stage=zero.stage,
        gradient_scale=1.0 if config.gradient_allreduce_op == "sum" else 1 / (gradient_divisor or num_data_ranks),
        communication_dtype=dtype_named(config.communication_data_type),
        accumulation_dtype=dtype_named(config.data_types.grad_accum_dtype) or optimizer_dtypes(config).master,
        weight_target=target_of(zero.offload_param, "offload_param", config) if zero.stage == 3 else DEVICE,
        state_target=target_of(zero.offload_optimizer, "offload_optimizer", config),
        offloaded_share=zero.offload_optimizer.ratio,
        node_size=check_node_size(config, num_data_ranks),
        reduce_numel=zero.reduce_bucket_size,
        prefetch_numel=zero.stage3_prefetch_bucket_size,
        # Between a unit's forward and its backward, the units after it run twice.
        cache_numel=min(zero.stage3_max_live_parameters, zero.stage3_max_reuse_distance // 2),
        config=zero,
    )


def optimizer_dtypes(config: Config) -> OptimizerDtypes:
    if config.fp16.enabled and config.fp16.fp16_master_weights_and_grads:
        return OptimizerDtypes(master=torch.float16)
    if config.bf16.enabled and config.bf16.bf16_master_weights_and_grads:
        return OptimizerDtypes(torch.bfloat16, torch.bfloat16 if config.bf16.bf16_optimizer_states else None)
    return OptimizerDtypes()


def autocast_dtype(config: Config, device: torch.device) -> torch.dtype | None:
    if not config.torch_autocast.enabled:
        return None
    return dtype_named(config.torch_autocast.dtype) or torch.get_autocast_dtype(device.type)


def loss_scaler(config: Config, mesh: Mesh) -> LossScaler:
    computes_in_fp16 = config.fp16.enabled or autocast_dtype(config, mesh.device) == torch.float16
    return LossScaler(config.fp16 if computes_in_fp16 else None, fails_at_minimum=config.zero_optimization.stage > 0)


def prepare_model(model: nn.Module, config: Config, device: torch.device) -> Callable[[Parameter], torch.dtype]:
    """Move and cast the buffers and mark the leaf modules. Returns what gives each parameter's dtype."""
    zero, dtype = config.zero_optimization, getattr(torch, config.model_dtype)
    kept = kept_in_fp32(model, config.data_types.keep_in_fp32_modules, dtype)
    buffer_dtype = dtype_named(config.data_types.buffer_dtype)
    for buffer in model.buffers():
        wanted = torch.float32 if buffer in kept else buffer_dtype
        buffer.data = buffer.data.to(device, wanted if buffer.is_floating_point() else None)
    kept |= fp32_norm_weights(model) | fp32_adapters(model)

    def dtype_of(param: Tensor) -> torch.dtype:
        if dtype == torch.float32:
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
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
