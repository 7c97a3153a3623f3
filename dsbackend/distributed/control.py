"""How ranks agree on the host: flags, JSON values, failures and metadata messages.

Note [Agreeing on the host]: a collective on the device makes the host wait for all queued kernels before it can read
the result, and NCCL pairs it with whichever collective the other ranks issue next. So whatever decides a rank's
control flow travels as tagged messages on the job's gloo group. These wait for no device, and cannot be mistaken for
another kind of message (see tags.py).

Every rank of the given group must make each call, apart from the metadata messages. A `label` or `call` names the
operation in the error that is raised if a rank does not arrive.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend.distributed import backends, tags
from dsbackend.distributed.backends import Wait
from dsbackend.distributed.failure import explained, report
from dsbackend.distributed.group import Group
from dsbackend.distributed.host import is_on_host
from dsbackend.distributed.waits import Waiting
from dsbackend.errors import CommunicationError, UsageError

# A receive must know its size. So a message starts with a head of fixed size, which holds its length and, for most
# messages, all of its bytes.
_HEAD_BYTES = 2048
_LENGTH_BYTES = 8

Decide = Callable[[list[Any]], list[Any]]  # From every rank's value to a reply for each rank.
_Post = Callable[[dist.ProcessGroup, Sequence[backends.Message], Sequence[backends.Message], int], Wait]


def all_reduce_flags(group: Group, bits: int, num_bits: int, label: str) -> int:
    """The bitwise OR of all ranks' `bits`."""
    num_bytes = num_bits // 8 + 1
    tag = tags.for_flags(num_bytes)
    for target, source in _dissemination_rounds(group):
        ours, theirs = bytearray(bits.to_bytes(num_bytes, "little")), bytearray(num_bytes)
        with explained(label):
            backends.post(group.host, [(_as_tensor(ours), target)], [(_as_tensor(theirs), source)], tag)()
        bits |= int.from_bytes(theirs, "little")
    return bits


def all_reduce_flags_if_same(group: Group, call: str, bits: int, num_bits: int, label: str) -> int | None:
    """Like `all_reduce_flags`, but the result is None on all ranks unless all pass the same `call`."""
    key = zlib.crc32(call.encode())
    header = key << 32 | ~key % (1 << 32)  # Under OR, a key and its complement overlap unless all keys are equal.
    headers, result = divmod(all_reduce_flags(group, header << num_bits | bits, 64 + num_bits, label), 1 << num_bits)
    return result if headers == header else None


def checked_all_reduce_flags(group: Group, call: str, bits: int, num_bits: int, advice: str = "") -> int:
    """Like `all_reduce_flags`, but it raises on all ranks unless all pass the same `call`."""
    result = all_reduce_flags_if_same(group, call, bits, num_bits, f"{call}, which every rank must call")
    if result is None:
        rank = group.global_ranks[group.rank]
        raise CommunicationError(
            f"The ranks have diverged: rank {rank} is in {call}, and another is not. {advice}".strip()
        )
    return result


def checked_barrier(group: Group, call: str, advice: str = "") -> None:
    """Wait for all ranks, and raise on all of them unless all pass the same `call`."""
    checked_all_reduce_flags(group, call, 0, 0, advice)


def all_gather_json(group: Group, value: Any, label: str) -> list[Any]:
    """Every rank's `value`, which JSON must be able to hold. It is meant for set-up; steps should use flags."""
    known = {str(group.rank): value}
    for target, source in _dissemination_rounds(group):
        ours = json.dumps(known).encode()
        with explained(label):
            receive = _start_receive(backends.post, group.host, source, tags.ALL_GATHER_JSON)
            sent = _start_send(backends.post, group.host, ours, target, tags.ALL_GATHER_JSON)
            theirs = receive()
            sent()
        known |= json.loads(theirs)
    return [known.get(str(rank)) for rank in range(group.size)]


@contextmanager
def fail_together(group: Group, action: str, error_type: type[Exception]) -> Iterator[None]:
    """Run a block that needs no other rank. If it raises on any rank, raise on all, so that none goes on to wait.

    A rank that failed keeps its own error. The others raise `error_type("Rank N could not {action}: cause")`.
    """
    try:
        yield
    except Exception as error:
        raise_if_any_failed(group, action, error, error_type)
    else:
        raise_if_any_failed(group, action, None, error_type)


def raise_if_any_failed(
    group: Group, action: str, error: Exception | None, error_type: type[Exception], flag: bool = False
) -> bool:
    """The exchange behind `fail_together`. If no rank has an `error`, it returns whether any has set `flag`."""
    label = f"the attempt to {action}"
    result = all_reduce_flags_if_same(group, action, (error is not None) << 1 | flag, 2, label)
    if result in (0, 1):
        return bool(result)
    reports = all_gather_json(group, [action, None if error is None else _describe(error, error_type)], label)
    if error is not None:
        raise error
    for rank, (their_action, cause) in zip(group.global_ranks, reports, strict=True):
        if cause is not None:
            raise error_type(f"Rank {rank} could not {their_action}: {cause}")
    rank, other = next((rank, other) for rank, (other, _) in enumerate(reports) if other != action)
    raise UsageError(
        f"The ranks have diverged: this one is about to {action}, and rank {group.global_ranks[rank]} to {other}."
    )


class CollectiveCall:
    """One call, such as a save, that all ranks go through in steps, with rank 0 deciding between the steps.

    Unlike the functions above, it may run on a background thread while training goes on. Its messages have a tag of
    their own and always travel on gloo, because the shared-memory transport is not thread-safe.
    """

    def __init__(self, world: Group, name: str, error_type: type[Exception]) -> None:
        self.rank, self.size = world.rank, world.size
        self._host = world.host
        self._name = name
        self._error_type = error_type
        self._have_all_arrived = False

    def run(self, work: Callable[[], Any], decide: Decide | None = None) -> Any:
        """Every rank does `work`, and gets the reply that rank 0 `decide`s on. JSON must hold results and replies.

        If any rank's `work` fails, or `decide` does, all ranks raise the same error.
        """
        failure = None
        try:
            message = {"call": self._name, "value": work()}
        except Exception as error:
            failure = error
            message = {"call": self._name, "error": _describe(error, self._error_type)}
        if self.rank == 0:
            others = range(1, self.size)
            reply, *replies = self._decide([message, *self._receive(others)], decide)
            self._send(dict(zip(others, replies, strict=True)))
        else:
            self._send({0: message})
            (reply,) = self._receive([0])
        self._have_all_arrived = True
        if "error" in reply:
            raise self._error_type(reply["error"]) from failure
        return reply["value"]

    def _decide(self, messages: list[dict[str, Any]], decide: Decide | None) -> list[dict[str, Any]]:
        try:
            for rank, message in enumerate(messages):
                if message["call"] != self._name:
                    raise self._error_type(
                        f"Rank 0 called {self._name} while rank {rank} called {message['call']}. "
                        "Every rank must make the same calls."
                    )
                if "error" in message:
                    raise self._error_type(f"{self._name} failed on rank {rank}: {message['error']}")
            replies = decide([message["value"] for message in messages]) if decide else [None] * self.size
            return [{"value": reply} for reply in replies]
        except Exception as error:
            return [{"error": _describe(error, self._error_type)}] * self.size

    def _send(self, messages: dict[int, Any]) -> None:
        texts = {peer: json.dumps(message).encode() for peer, message in messages.items()}
        self._with_each(
            texts, lambda peer: _start_send(backends.post_on_gloo, self._host, texts[peer], peer, tags.COLLECTIVE_CALL)
        )

    def _receive(self, peers: Iterable[int]) -> list[Any]:
        texts = self._with_each(
            peers, lambda peer: _start_receive(backends.post_on_gloo, self._host, peer, tags.COLLECTIVE_CALL)
        )
        return [json.loads(text) for text in texts]

    def _with_each(self, peers: Iterable[int], start: Callable[[int], Wait]) -> list[Any]:
        """Start a transfer with each peer, then wait for all. A failure names the peer."""
        waits = {}
        results = []
        try:
            for peer in peers:
                waits[peer] = start(peer)
            with Waiting(self._name, is_timed=False):  # It is no part of a step, and may be on another thread.
                for peer in waits:
                    results.append(waits[peer]())
        except RuntimeError as error:
            report(self._name)
            if self._have_all_arrived:
                cause = f"Rank {peer} died or did not respond in time during {self._name}."
            else:
                cause = (
                    f"Rank {peer} did not arrive in {self._name} in time, or has died. "
                    f"Every rank must call {self._name}, because each holds a part of the state."
                )
            raise CommunicationError(f"{cause} The transport said: {error}") from error
        return results


def send_metadata(group: Group, text: bytes, peer: int, label: str, channel: int = 0) -> Wait:
    """Start sending a few bytes to one rank of the group. The messages of one channel arrive in order."""
    with explained(label):
        wait = _start_send(backends.post, group.host, text, group.global_ranks[peer], tags.for_metadata(channel))
    return explained(label)(wait)


def expect_metadata(group: Group, peer: int, label: str, channel: int = 0) -> Callable[[], bytes]:
    """Post the receive of a metadata message. Call the functions that it returns in order; each waits for its text."""
    with explained(label):
        receive = _start_receive(backends.post, group.host, group.global_ranks[peer], tags.for_metadata(channel))
    return explained(label)(receive)


def abort(group: Group) -> None:
    """Close the group's connections on the host for good, so that ranks that wait for this one fail at once."""
    backends.close_shm_channels()
    if group.size > 1 and is_on_host(group.process_group):
        _close_connections(group.process_group)
    if group.host.size() > 1:
        _close_connections(group.host)


def _close_connections(group: dist.ProcessGroup) -> None:
    """Gloo ignores `ProcessGroup.abort`, but it closes all of a group's connections when a wait times out.

    A receive from a rank that is not connected yet would first wait for that rank, for five times the job's timeout.
    """
    for peer in backends.connected_peers(group):  # Some may have gone, and their receives fail sooner.
        with suppress(RuntimeError):
            group.recv([torch.zeros(1)], peer, tags.NEVER_SENT).wait(timedelta(milliseconds=1))


def _dissemination_rounds(group: Group) -> Iterator[tuple[int, int]]:
    """The global ranks to send to and receive from. After these log2(size) rounds each rank has heard from all."""
    for shift in range((group.size - 1).bit_length()):
        distance = 1 << shift
        yield group.global_ranks[(group.rank + distance) % group.size], group.global_ranks[group.rank - distance]


def _start_send(post: _Post, host: dist.ProcessGroup, text: bytes, peer: int, tag: int) -> Wait:
    data = bytearray(len(text).to_bytes(_LENGTH_BYTES, "little") + text.ljust(_HEAD_BYTES - _LENGTH_BYTES))
    parts = filter(None, (data[:_HEAD_BYTES], data[_HEAD_BYTES:]))
    waits = [post(host, [(_as_tensor(part), peer)], [], tag + number) for number, part in enumerate(parts)]
    return lambda: [wait() for wait in waits]


def _start_receive(post: _Post, host: dist.ProcessGroup, peer: int, tag: int) -> Callable[[], bytes]:
    head = bytearray(_HEAD_BYTES)
    wait = post(host, [], [(_as_tensor(head), peer)], tag)

    def finish() -> bytes:
        wait()
        end = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
        if rest := bytearray(max(end - _HEAD_BYTES, 0)):
            post(host, [], [(_as_tensor(rest), peer)], tag + 1)()
        return bytes(head[_LENGTH_BYTES:end] + rest)

    return finish


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _describe(error: Exception, expected_type: type[Exception]) -> str:
    return str(error) if isinstance(error, expected_type) else f"{type(error).__name__}: {error}"
