"""The state of torchao's low-bit optimizers, as the plain tensors that a checkpoint can hold.

Each moment is a tensor subclass around its codes and scales. Those are saved as they are, under names such as
"exp_avg:codes", because quantizing the values again would change them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from dsbackend.optim.state_edits import State

_CODES = ":codes"


def unwrapped(state: State) -> Iterator[tuple[str, Any]]:
    """The items, with each moment's inner tensors in its place."""
    for name, value in state.items():
        if type(value).__module__.startswith("torchao."):
            yield from ((f"{name}:{inner}", getattr(value, inner)) for inner in value.__tensor_flatten__()[0])
        else:
            yield name, value


def wrap(state: State, holder_of: Callable[[str], Optimizer], shape: tuple[int, ...]) -> None:
    """The reverse, in place. The moments use the inner tensors that `state` has."""
    for name in [key.removesuffix(_CODES) for key in state if isinstance(key, str) and key.endswith(_CODES)]:
        like = torch.empty((), device=state[name + _CODES].device).expand(shape)
        moment = holder_of(name)._new_buffer(like, name.endswith("exp_avg"))  # type: ignore[attr-defined]
        for inner in moment.__tensor_flatten__()[0]:
            setattr(moment, inner, state.pop(f"{name}:{inner}"))
        state[name] = moment
