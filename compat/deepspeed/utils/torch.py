"""`deepspeed.utils.torch`."""

from dsbackend.helpers.runtime import required_torch_version

__all__ = ["required_torch_version"]
