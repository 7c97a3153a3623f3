"""What user code asks about the config's `torch_autocast`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from dsbackend.engine.engine import DeepSpeedEngine
from dsbackend.errors import UnsupportedError


def get_default_autocast_lower_precision_modules() -> list[str]:
    """Return the default of `torch_autocast.lower_precision_safe_modules`, to which a config may add."""
    kinds = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    return [f"{kind.__module__}.{kind.__name__}" for kind in kinds]


def init_autocast_params(
    engine: DeepSpeedEngine, dtype: torch.dtype, torch_autocast_lower_precision_safe_modules: Sequence[str] | None
) -> None:
    """Check that the engine has this autocast already. `initialize` sets it up, and it cannot change afterwards.

    Args:
        engine: The engine.
        dtype: Must be that of its config.
        torch_autocast_lower_precision_safe_modules: Must be None, or that of its config.
    """
    modules = (None, engine.settings.torch_autocast.lower_precision_safe_modules)
    if dtype != engine.torch_autocast_dtype() or torch_autocast_lower_precision_safe_modules not in modules:
        raise UnsupportedError(
            "init_autocast_params cannot change an engine's autocast. Set torch_autocast in the config, and "
            "communication_data_type for the dtype in which gradients are reduced."
        )


def autocast_if_enabled(engine: DeepSpeedEngine) -> AbstractContextManager[object]:
    """Return the autocast of the engine's forward, for work outside that, such as a loss."""
    return engine._autocast()
