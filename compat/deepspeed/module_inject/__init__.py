"""`deepspeed.module_inject`."""

from deepspeed.module_inject.layers import set_autotp_mode

__all__ = ["set_autotp_mode"]
