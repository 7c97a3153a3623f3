"""`deepspeed.utils`."""

from dsbackend.utils import *  # noqa: F403
