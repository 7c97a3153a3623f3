"""`deepspeed.checkpointing`."""

from dsbackend.checkpointing import *  # noqa: F403
