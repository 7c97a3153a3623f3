"""`deepspeed.runtime.activation_checkpointing.checkpointing`."""

from dsbackend.activation_checkpointing import rng
from dsbackend.checkpointing import *  # noqa: F403

# Megatron's descendants take these over, private though they are.
_CUDA_RNG_STATE_TRACKER = rng.get_cuda_rng_tracker()
_MODEL_PARALLEL_RNG_TRACKER_NAME = rng.MODEL_PARALLEL_STREAM
_set_cuda_rng_state = rng.set_device_rng_state
