"""`deepspeed.utils.nvtx`."""

from dsbackend.utils import instrument_w_nvtx

__all__ = ["instrument_w_nvtx"]
