"""`param.ds_tensor`: this rank's range of a stage 3 parameter, which some libraries read, write and move themselves.

It is a view of the bucket's weights. Assigning to its `data` would only make it a view of something else: the bucket
would keep the device's memory, and train on the old values. So the assignment goes to the bucket.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsbackend._torch_private import disabled_torch_function
from dsbackend.errors import UsageError


class DsTensor(Tensor):
    """Whatever is computed from it is a plain tensor, and so is a copy or a pickle of it."""

    __torch_function__ = disabled_torch_function
    _assign: Callable[[Tensor], None]

    @classmethod
    def of(cls, view: Tensor, assign: Callable[[Tensor], None]) -> "DsTensor":
        with torch.inference_mode(False):
            tensor: Any = view.data  # Unlike a view, `data` does not keep its base alive.
        tensor.__class__ = cls
        tensor._assign = assign
        return tensor

    def point_at(self, view: Tensor) -> None:
        Tensor.data.__set__(self, view)  # type: ignore[attr-defined]

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise UsageError(
                f"ds_tensor has the shape {list(self.shape)} and is {self.dtype}, so its data cannot become "
                f"{list(values.shape)} of {values.dtype}. To free the device's memory, move it to the host or call "
                "engine.offload_states()."
            )
        if (values.device, values.data_ptr()) != (self.device, self.data_ptr()):
            with torch.inference_mode(False), torch.no_grad():
                self._assign(values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.data.clone()
