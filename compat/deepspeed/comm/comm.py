"""`deepspeed.comm.comm`."""

from dsbackend.comm import *  # noqa: F403
