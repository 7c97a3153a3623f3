"""`deepspeed.runtime.activation_checkpointing.checkpointing`."""

from dsbackend.checkpointing import *  # noqa: F403
