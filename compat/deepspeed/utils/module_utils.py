"""`deepspeed.utils.module_utils`."""

from dsbackend.utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
