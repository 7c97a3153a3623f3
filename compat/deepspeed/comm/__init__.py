"""`deepspeed.comm`."""

from dsbackend.comm import *  # noqa: F403
