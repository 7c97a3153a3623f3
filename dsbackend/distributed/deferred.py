"""An operation that stays in flight while user code runs, and is waited for by whoever needs its result first."""

import torch

from dsbackend.device.current import is_accelerator, module_of
from dsbackend.distributed.group import Work


class DeferredWork:
    """The first wait may come on a stream of the user's. No other follows, so it holds up the first stream too."""

    def __init__(self, work: Work, device: torch.device) -> None:
        self._work = work
        self._stream = module_of(device).current_stream(device) if is_accelerator(device) else None

    def wait(self) -> None:
        self._work.wait()
        if (stream := self._stream) is not None:
            current = module_of(stream.device).current_stream(stream.device)
            if current != stream:
                stream.wait_stream(current)
