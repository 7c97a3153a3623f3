"""The flat buffer that holds all of a bucket's weights while they are gathered."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dsbackend._torch_private import storage_use_count
from dsbackend.device.memory import Memory
from dsbackend.distributed.group import Work
from dsbackend.sharding.layout import FlatLayout
from dsbackend.zero.kept_views import has_kept_views
from dsbackend.zero.weight_formats import WeightFormat


class BufferState(Enum):
    """Invariant: the flat buffer has storage exactly when the state is not FREED."""

    FREED = auto()  # Only this rank's part of the weights exists.
    GATHERING = auto()  # An all-gather owns the flat buffer: do not read or free it.
    GATHERED = auto()  # The flat buffer holds the weights. Below stage 3 it always does.


@dataclass
class PendingGather:
    """An all-gather in flight. It owns both buffers until `work` has been waited for."""

    work: Work
    gathered: Tensor  # What the ranks have sent. For plain weights it is `unsharded` itself.
    unsharded: Tensor
    format: WeightFormat

    def wait(self) -> Tensor:
        self.work.wait()
        if self.gathered is not self.unsharded:
            self.format.post_all_gather(self.gathered, self.unsharded)
        return self.unsharded


class UnshardedBuffer:
    """Note [One storage for life]: autograd saves views of the gathered weights in forward, and reads them in backward.

    So freeing the buffer shrinks its storage to nothing, and gathering grows that same storage again. Gathering into
    any other would leave autograd reading the old one.
    """

    def __init__(self, layout: FlatLayout, dtype: torch.dtype, memory: Memory, label: str) -> None:
        self._layout = layout
        self._memory = memory
        # The blocks of a list are of one kind. Unlike a tuple, a string is hashed only once.
        self._kind = repr((label.rstrip("0123456789"), layout.shapes))
        self._gather: PendingGather | None = None
        self.state = BufferState.GATHERED
        self.replace(memory.on_device(layout.numel, dtype))
        for gap in layout.padding():
            self.flat[gap] = 0
        self._use_count = 0

    def replace(self, flat: Tensor) -> None:
        self.flat = flat
        self.views = self.views_of(flat)

    def views_of(self, flat: Tensor) -> list[Tensor]:
        return [flat[self._layout.in_flat(position)].view(shape) for position, shape in enumerate(self._layout.shapes)]

    def count_own_views(self) -> None:
        """Call it before user code could make views of its own."""
        self._use_count = storage_use_count(self.flat)

    def refill(self) -> None:
        self._memory.refill(self.flat)
        self.count_own_views()

    def expect(self, gather: PendingGather) -> None:
        self._gather = gather
        self.state = BufferState.GATHERING

    def fill(self, values: Tensor) -> None:
        self.wait()
        if self.state is BufferState.FREED:
            self.refill()
        self.flat.copy_(values)
        self.state = BufferState.GATHERED

    def wait(self) -> None:
        if self._gather:
            self._gather.wait()
            self._gather = None
            self.state = BufferState.GATHERED

    def free(self, owner: object, graph: Callable[[], Iterable[Node]]) -> None:
        """Whether views were kept is remembered for as long as `owner` lives. `graph` is as for `has_kept_views`."""
        num_new_views = storage_use_count(self.flat) - self._use_count
        is_shared_with_numpy = not self.flat.untyped_storage().resizable()
        if is_shared_with_numpy or has_kept_views(self.flat, self.views, num_new_views, self._kind, owner, graph):
            # The old storage keeps its values, for those views and for autograd's, until they have all gone.
            with torch.inference_mode(False):
                self.replace(self._memory.on_device(self._layout.numel, self.flat.dtype))
        self._memory.free(self.flat)
        self.state = BufferState.FREED
