"""The keys in the job's store on which one rank asks all where they are, and they answer."""

import json
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from dsbackend._torch_private import default_store
from dsbackend.distributed.hang_report import RankState

_T = TypeVar("_T")

_CALL_SECONDS = 2.0
_CONNECTION_SECONDS = 30.0


class Board:
    """Each call raises `ConnectionError` if the store has gone, or does not answer at once."""

    def __init__(self) -> None:
        store = default_store()
        self.job: str = store.compare_set("dsbackend/job", "", secrets.token_hex(8)).decode()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self._address = (store.host, store.port) if isinstance(store, dist.TCPStore) else None
        self._connection: dist.TCPStore | None = None
        self._caller: threading.Thread | None = None

    def request(self, own: str = "") -> str:
        """The open request, if any. `own` becomes it if there is none."""
        return self._call(lambda store: store.compare_set("request", "", own)).decode()

    def answer(self, request: str, states: list[RankState]) -> None:
        lines = "".join(f"{json.dumps(state)}\n" for state in states)
        self._call(lambda store: store.append(request, lines))  # type: ignore[attr-defined]

    def answers(self, request: str) -> list[RankState]:
        return [RankState(*json.loads(line)) for line in self._call(lambda store: store.get(request)).splitlines()]

    def withdraw(self, request: str) -> None:
        self._call(lambda store: (store.compare_set("request", request, ""), store.delete_key(request)))

    def finish_call(self, seconds: float) -> None:
        """Wait for one that took too long, and was left running."""
        if self._caller:
            self._caller.join(seconds)

    def _call(self, action: Callable[[dist.Store], _T]) -> _T:
        """On a thread, because torch's client waits for ever if the rank that hosts the store has been stopped."""
        if self._caller and self._caller.is_alive():
            raise ConnectionError("The job's store has not answered the last call.")
        result: futures.Future[_T] = futures.Future()

        def call() -> None:
            try:
                result.set_result(action(self._open()))
            except (RuntimeError, OSError, ValueError) as error:  # The last means that the group has been destroyed.
                self._connection = None  # torch would print a C++ stack at each use of a broken one.
                result.set_exception(ConnectionError(error))

        self._caller = threading.Thread(target=call, name="dsbackend store", daemon=True)
        self._caller.start()
        self._caller.join(_CALL_SECONDS)
        if not result.done():
            raise ConnectionError("The job's store does not answer.")
        return result.result()

    def _open(self) -> dist.Store:
        """On a connection of our own, because the training thread may be blocked on torch's."""
        if self._address is None:
            return dist.PrefixStore(f"dsbackend/{self.job}", default_store())
        # If the store's host has ended, this fails quietly. torch's client would print a C++ stack.
        socket.create_connection(self._address, _CONNECTION_SECONDS).close()
        if self._connection is None:
            self._connection = dist.TCPStore(*self._address, timeout=timedelta(seconds=_CONNECTION_SECONDS))
        return dist.PrefixStore(f"dsbackend/{self.job}", self._connection)
