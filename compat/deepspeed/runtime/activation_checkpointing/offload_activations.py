"""`deepspeed.runtime.activation_checkpointing.offload_activations`."""

from dsbackend.activation_checkpointing.hidden_states import CheckpointHiddenStatesOffload
from dsbackend.activation_checkpointing.hidden_states import (
    CheckpointHiddenStatesOffload as get_checkpoint_hidden_states_offloading_ctx_manager,
)

__all__ = ["CheckpointHiddenStatesOffload", "get_checkpoint_hidden_states_offloading_ctx_manager"]
