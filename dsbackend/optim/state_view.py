"""A tensor in `optimizer.state` that is a view of a flat buffer, and that user code may move to the host and back.

Assigning to its `data` would only make it a view of something else, and the buffer would keep the device's memory. A
range cannot be freed alone, and user code moves one after another. So all of the state goes with the first.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsbackend._torch_private import disabled_torch_function

MoveState = Callable[[bool], None]  # Its argument says whether the state goes to the host.


class StateView(Tensor):
    """Whatever is computed from it is a plain tensor, and so is a copy or a pickle of it."""

    __torch_function__ = disabled_torch_function
    find_mover: Callable[[], MoveState | None] | None = None  # A weak reference, if the buffer can move.

    @classmethod
    def around(cls, view: Tensor) -> Any:
        tensor: Any = view.data  # Unlike a view, `data` does not keep its base alive.
        tensor.__class__ = cls
        return tensor

    def point_at(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        move = self.find_mover and self.find_mover()
        if move and values.is_cpu != self.is_cpu and (values.shape, values.dtype) == (self.shape, self.dtype):
            self.data.copy_(values.detach())
            move(values.is_cpu)
        else:
            self.find_mover = None
            self.point_at(values)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.data)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.data.clone()
