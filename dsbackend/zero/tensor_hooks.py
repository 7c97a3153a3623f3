"""The hooks that a runtime puts on tensors."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from dsbackend.patching.forwards import skippable_hook


def register_even_if_frozen(param: Tensor, register: Callable[[Any], RemovableHandle], hook: Any) -> RemovableHandle:
    """torch refuses a hook on a frozen parameter, though it keeps one through freezing and unfreezing."""
    was_required = param.requires_grad
    param.requires_grad_(True)
    handle = register(hook)
    param.requires_grad_(was_required)
    return handle


def weak_hook(method: Callable[..., None], *args: Any) -> Callable[[Any], None]:
    """A tensor hook that does not keep the runtime alive. Python's collector cannot see through autograd."""
    owner = weakref.ref(method.__self__)  # type: ignore[attr-defined]
    function = method.__func__  # type: ignore[attr-defined]

    def hook(value: Any) -> None:
        if (runtime := owner()) is not None:
            function(runtime, *args, value)

    hook.__torch_unserializable__ = True  # type: ignore[attr-defined]  # Spares a warning in `torch.save`.
    return skippable_hook(hook)


def remove_hooks(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
