"""torch's clipping functions within an accumulation window.

There `param.grad` may be this rank's own sum, or None because it has been reduced. Clipping either would give another
result than one process gets. A clip is an edit, which every rank makes, so it may start the reduction that it needs.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from dsbackend._torch_private import wrap_clipping

Prepare = Callable[[Sequence[Tensor]], None]


@cache
def call_before_clipping(prepare: Prepare) -> None:
    """`prepare` gets the parameters of every clip from here on."""
    wrap_clipping(clip_grad_norm_, lambda clip: partial(_clip, clip, "max_norm", prepare))
    wrap_clipping(clip_grad_value_, lambda clip: partial(_clip, clip, "clip_value", prepare))


def _clip(clip: Callable[..., Any], limit: str, prepare: Prepare, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if (args[0] if args else kwargs.get(limit)) != math.inf:  # Without a limit it is a read, maybe on one rank alone.
        prepare(params)
    return clip(params or parameters, *args, **kwargs)  # torch warns of an exhausted generator.
