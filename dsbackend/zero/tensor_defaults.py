"""Giving the tensors that constructors make a device and a dtype, for `OnDevice` and `Init`."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TAKE_DTYPE = frozenset({torch.empty, torch.zeros, torch.ones})
_FACTORIES = _TAKE_DTYPE | {torch.full, torch.eye, torch.randn, torch.tensor, torch.arange}


class OnDevice(TorchFunctionMode):
    """Within it new tensors lie on `device`, and floating-point ones have `dtype`, unless they name their own.

    `torch.set_default_dtype` would also lower `arange(n) / n`, and with it the precision of rotary tables. With a
    `dtype` of None, only the device is set.

    Args:
        dtype: The dtype of new floating-point tensors, or None.
        device: Their device. On "meta" they take no memory.
        enabled: If false, the context does nothing.
    """

    def __init__(self, dtype: torch.dtype | None, device: torch.device | str = "meta", enabled: bool = True) -> None:
        super().__init__()
        self.dtype = dtype
        self.device = device
        self.enabled = enabled

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not self.enabled or function not in _FACTORIES:
            return function(*args, **kwargs)
        if kwargs.get("device") is None:
            kwargs["device"] = self.device
        if self.dtype is None or kwargs.get("dtype") is not None or function is torch.arange:
            return function(*args, **kwargs)
        if function in _TAKE_DTYPE:
            return function(*args, **{**kwargs, "dtype": self.dtype})
        tensor = function(*args, **kwargs)
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(self.dtype)
        return tensor
