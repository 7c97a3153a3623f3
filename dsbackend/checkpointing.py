"""Activation checkpointing behind DeepSpeed's API, on `torch.utils.checkpoint`. Saving a job is `checkpoint`."""

from dsbackend.activation_checkpointing.hidden_states import CheckpointHiddenStatesOffload
from dsbackend.activation_checkpointing.options import (
    configure,
    is_configured,
    partition_activations_in_checkpoint,
    reset,
    set_num_layers,
)
from dsbackend.activation_checkpointing.recompute import CheckpointFunction, checkpoint, non_reentrant_checkpoint
from dsbackend.activation_checkpointing.rng import (
    CudaRNGStatesTracker,
    get_cuda_rng_tracker,
    model_parallel_cuda_manual_seed,
    model_parallel_reconfigure_tp_seed,
)

__all__ = [
    "CheckpointFunction",
    "CheckpointHiddenStatesOffload",
    "CudaRNGStatesTracker",
    "checkpoint",
    "configure",
    "get_cuda_rng_tracker",
    "is_configured",
    "model_parallel_cuda_manual_seed",
    "model_parallel_reconfigure_tp_seed",
    "non_reentrant_checkpoint",
    "partition_activations_in_checkpoint",
    "reset",
    "set_num_layers",
]
