"""`deepspeed.checkpointing`."""

from deepspeed.runtime.activation_checkpointing.checkpointing import (  # noqa: F401
    _CUDA_RNG_STATE_TRACKER,
    _MODEL_PARALLEL_RNG_TRACKER_NAME,
    _set_cuda_rng_state,
)
from dsbackend.checkpointing import *  # noqa: F403
