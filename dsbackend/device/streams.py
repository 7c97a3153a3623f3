"""Finishing a step's work later, when user code may be on a stream of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dsbackend.device.current import module_of


def current_stream(device: torch.device) -> torch.Stream:
    return module_of(device).current_stream(device)


@contextmanager
def ordered_on(stream: torch.Stream) -> Iterator[None]:
    """Queue the block's work on an accelerator's `stream`. Later work on the current stream comes after it too."""
    current = current_stream(stream.device)
    if current == stream:
        yield
        return
    with module_of(stream.device).stream(stream):
        yield
    current.wait_stream(stream)
