"""How the ranks of a job agree on each step of a save or a load. One rank's failure is raised on all of them."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from dsbackend.distributed.failure import report
from dsbackend.errors import CheckpointError, CommunicationError

# Tagged messages, not collectives: they cannot be mistaken for those of a rank that is still training, and a
# background save can send them while training goes on, with no process group of its own.
_TAG = 0x636B7074

Decide = Callable[[list[Any]], list[Any]]


class Peers:
    """All ranks of the job, during one call of `operation`. `group` is a gloo group over them."""

    def __init__(self, group: dist.ProcessGroup, operation: str) -> None:
        self._group, self._operation = group, operation
        self.rank, self.size = group.rank(), group.size()
        self._have_met = False

    def agree(self, work: Callable[[], Any], decide: Decide | None = None) -> Any:
        """Every rank does `work`. Rank 0 then `decide`s on a reply to each from all results, which JSON must hold."""
        failure = None
        try:
            message = {"operation": self._operation, "value": work()}
        except Exception as error:
            failure, message = error, {"operation": self._operation, "error": _describe(error)}
        if self.rank == 0:
            others = range(1, self.size)
            replies = self._decide([message, *self._receive(others)], decide)
            self._send(others, replies[1:])
            reply = replies[0]
        else:
            self._send([0], [message])
            (reply,) = self._receive([0])
        self._have_met = True
        if "error" in reply:
            raise CheckpointError(reply["error"]) from failure
        return reply["value"]

    def _decide(self, messages: list[dict[str, Any]], decide: Decide | None) -> list[dict[str, Any]]:
        try:
            for rank, message in enumerate(messages):
                if message["operation"] != self._operation:
                    raise CheckpointError(
                        f"Rank 0 called {self._operation} while rank {rank} called {message['operation']}. "
                        "Every rank must make the same calls."
                    )
                if "error" in message:
                    raise CheckpointError(f"{self._operation} failed on rank {rank}: {message['error']}")
            replies = decide([message["value"] for message in messages]) if decide else [None] * self.size
            return [{"value": reply} for reply in replies]
        except Exception as error:
            return [{"error": _describe(error)}] * self.size

    def _send(self, peers: Iterable[int], messages: list[Any]) -> None:
        texts = [torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8) for message in messages]
        self._move("send", peers, [torch.tensor([len(text)], device="cpu") for text in texts])
        self._move("send", peers, texts)

    def _receive(self, peers: Iterable[int]) -> list[Any]:
        lengths = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in peers]
        self._move("recv", peers, lengths)
        texts = [torch.empty(int(length), dtype=torch.uint8, device="cpu") for length in lengths]
        self._move("recv", peers, texts)
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def _move(self, direction: str, peers: Iterable[int], tensors: list[torch.Tensor]) -> None:
        peer, pending = 0, {}
        try:
            for peer, tensor in zip(peers, tensors, strict=True):
                pending[peer] = getattr(self._group, direction)([tensor], peer, _TAG)
            for peer in pending:
                pending[peer].wait()
        except RuntimeError as error:
            report(self._operation)
            if self._have_met:
                cause = f"Rank {peer} died or did not respond in time during {self._operation}."
            else:
                cause = (
                    f"Rank {peer} did not arrive in {self._operation} in time, or has died. "
                    f"Every rank must call {self._operation}, because each holds a part of the state."
                )
            raise CommunicationError(f"{cause} The transport said: {error}") from error


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
