"""`deepspeed.compression.helper`."""

from dsbackend.utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
