"""`deepspeed.utils.init_on_device`."""

from dsbackend.zero.tensor_defaults import OnDevice

__all__ = ["OnDevice"]
