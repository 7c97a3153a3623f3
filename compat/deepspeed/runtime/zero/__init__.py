"""`deepspeed.runtime.zero`."""

from dsbackend.zero import *  # noqa: F403
