"""`deepspeed.runtime.zero.tiling`."""

from dsbackend.zero.tiled import TiledLinear

__all__ = ["TiledLinear"]
