"""The sends and receives between a stage and its neighbours.

Note [Activations of unknown size]: a receive must know its size, but activations may change shape at any time. So each
activation's description travels on the host, where waiting for it does not wait for a device. Waiting for it before
every receive would still keep the transfer from overlapping with computation. So while sizes stay the same from batch
to batch, the receiver posts a receive of the expected size at once. If the size then differs, the sender completes that
receive with a dummy send, and the activation follows as a `LATE_ACTIVATION`.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend.distributed import control
from dsbackend.distributed.backends import Wait
from dsbackend.distributed.group import Group, Work
from dsbackend.parallel.pipeline.packing import Description, packed_size
from dsbackend.parallel.pipeline.program import Message, MessageKind, Receive, Send
from dsbackend.parallel.pipeline.topology import PipelineParallelGrid

_MAX_SENDS_IN_FLIGHT = 4


class ShapeCache:
    """The size that each link's activations are expected to have. Both ends see the same sizes, so they agree."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._expected: dict[int, int] = {}
        self._last: dict[int, set[int]] = {}
        self._seen: dict[int, set[int]] = defaultdict(set)

    def expected(self, link: int) -> int:
        """The size in bytes, or 0 if none is expected."""
        return self._expected.get(link, 0)

    def record(self, link: int, size: int) -> None:
        self._seen[link].add(size)

    def end_batch(self) -> None:
        self._expected = {
            link: max(sizes)
            for link, sizes in self._seen.items()
            if self._is_enabled and len(sizes) == 1 and self._last.get(link, sizes) == sizes
        }
        self._last = self._seen
        self._seen = defaultdict(set)


class Directions(NamedTuple):
    """The groups that carry messages to later stages and to earlier ones. Both have the pipeline's ranks.

    In 1F1B's steady state two stages send to each other at the same moment, and each waits for the other's message. One
    NCCL communicator would run those transfers one after the other, so there each direction gets its own.

    Two communicators cannot deadlock here. Every stage still launches its transfers in the one order of program.py,
    which the checker proves safe even if each must end before the next starts. A second queue only lets some start
    sooner.
    """

    to_later: Group
    to_earlier: Group

    @classmethod
    def of(cls, grid: PipelineParallelGrid) -> "Directions":
        """Every rank calls it."""
        group = grid.pipeline
        return cls(group, group if group.size == 1 or group.matches_tags else grid.mesh.make_duplicate("pp"))

    def between(self, source: int, target: int) -> Group:
        return self.to_later if source < target else self.to_earlier


class Links:
    """One batch's messages. Between two chunks on the same stage, `put` and `take` hand a buffer over directly."""

    def __init__(self, directions: Directions, shape_cache: ShapeCache) -> None:
        self._directions = directions
        self._group = directions.to_later
        self._shape_cache = shape_cache
        self._buffers: dict[Message, Tensor] = {}
        self._descriptions: dict[Message, Description] = {}
        self._metadata_receives: dict[Message, Callable[[], bytes]] = {}
        self._receives: dict[Message, Work] = {}
        self._sends: deque[Work] = deque()
        self._metadata_sends: list[Wait] = []

    def put(self, message: Message, buffer: Tensor, description: Description | None = None) -> None:
        self._buffers[message] = buffer
        if description:
            self._descriptions[message] = description

    def take(self, message: Message) -> Tensor:
        if transfer := self._receives.pop(message, None):
            transfer.wait()
        return self._buffers.pop(message)

    def take_description(self, message: Message) -> Description:
        return self._descriptions.pop(message)

    def send(self, step: Send) -> None:
        message, peer = step
        if message.kind is MessageKind.GRADIENT:
            self._start_send(message, self._buffers.pop(message), peer)
            return
        if message.kind is MessageKind.LATE_ACTIVATION:
            if (buffer := self._buffers.pop(_content(message), None)) is not None:
                self._start_send(message, buffer, peer)
            return
        text = self._descriptions.pop(message).to_bytes()
        self._metadata_sends.append(
            control.send_metadata(self._group, text, peer, f"the sending of {_label(message)}", message.link)
        )
        size = self._buffers[message].numel()
        expected = self._shape_cache.expected(message.link)
        self._shape_cache.record(message.link, size)
        self._start_send(message, self._buffers.pop(message) if size == expected else self._new_buffer(expected), peer)

    def receive_gradient(self, step: Receive, size: int) -> None:
        self._start_receive(step.message, size, step.peer)

    def receive_activation(self, step: Receive) -> None:
        message = _content(step.message)
        peer = step.peer
        expected = self._shape_cache.expected(message.link)
        if step.message.kind is MessageKind.ACTIVATION:
            self._metadata_receives[message] = control.expect_metadata(
                self._group, peer, f"the wait for {_label(message)}", message.link
            )
            self._start_receive(message, expected, peer)
            return
        description = self._descriptions[message] = Description.from_bytes(self._metadata_receives.pop(message)())
        size = packed_size(description.specs)
        self._shape_cache.record(message.link, size)
        if size != expected:
            self.take(message)
            self._start_receive(step.message, size, peer)

    def finish(self) -> None:
        for transfer in self._sends:
            transfer.wait()
        for wait in self._metadata_sends:
            wait()
        self._shape_cache.end_batch()

    def _start_send(self, message: Message, buffer: Tensor, peer: int) -> None:
        if buffer.numel():
            group = self._directions.between(self._group.rank, peer)
            self._sends.append(group.send_and_receive([(buffer, peer)], [], _label(message), _tag(message)))
        if len(self._sends) > _MAX_SENDS_IN_FLIGHT:
            self._sends.popleft().wait()

    def _start_receive(self, message: Message, size: int, peer: int) -> None:
        buffer = self._buffers[_content(message)] = self._new_buffer(size)
        if size:
            group = self._directions.between(peer, self._group.rank)
            transfer = group.send_and_receive([], [(buffer, peer)], _label(message), _tag(message))
            self._receives[_content(message)] = transfer

    def _new_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._group.device)


def _content(message: Message) -> Message:
    """A late activation takes the place of the one that was expected."""
    return message._replace(kind=MessageKind.ACTIVATION) if message.kind is MessageKind.LATE_ACTIVATION else message


def _label(message: Message) -> str:
    what = "gradient" if message.kind is MessageKind.GRADIENT else "output"
    return f"the {what} of pipeline chunk {message.link} for micro-batch {message.micro_batch}"


def _tag(message: Message) -> int:
    return len(MessageKind) * message.link + message.kind.value
