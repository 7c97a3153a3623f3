"""`deepspeed.runtime.torch_autocast`."""

from dsbackend.helpers.autocast import (
    autocast_if_enabled,
    get_default_autocast_lower_precision_modules,
    init_autocast_params,
)

__all__ = ["autocast_if_enabled", "get_default_autocast_lower_precision_modules", "init_autocast_params"]
