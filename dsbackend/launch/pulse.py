"""How the nodes of an elastic job notice that one has gone silent.

A host that loses power closes no connection, so its peers would wait in a collective until that times out, and in a
call on the store for longer still. Silence is measured on the listener's own clock.
"""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
from torch.distributed import Store

from dsbackend.launch.lease import Lease

_INTERVAL = 0.5


class Pulse:
    """Counts `key` up in the leader's store and tends the lease. If either fails for too long, it stops this node."""

    def __init__(self, connect: Callable[[], Store], port: int, lease: Lease, timeout: float) -> None:
        self.key = "pulse"
        self.has_all_nodes = False  # Then no node is left to succeed the leader, and slow storage need not stop it.
        self.has_lost_lease = False
        self._connect = connect
        self._port = port
        self._lease = lease
        self._timeout = timeout
        # These are added up, so that the time for which a scheduler suspends the job does not count.
        self._silence = self._unrenewed = 0.0
        self._heard: dict[str, tuple[int, float]] = {}
        self._has_ended = threading.Event()

    @contextmanager
    def beating(self) -> Iterator[None]:
        threads = [threading.Thread(target=work, daemon=True) for work in (self._watch, self._beat, self._tend)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._has_ended.set()
            for thread in threads:
                thread.join(2 * _INTERVAL)
            self._disconnect()

    def is_silent(self, store: Store, key: str) -> bool:
        count, now = store.add(key, 0), time.monotonic()
        if key not in self._heard or self._heard[key][0] != count:
            self._heard[key] = count, now
        return now - self._heard[key][1] > self._timeout

    def _beat(self) -> None:
        with suppress(RuntimeError):  # The main thread meets the same error, and reports it.
            store = self._connect()  # A call that waits for a key would hold up a shared connection.
            while not self._has_ended.wait(_INTERVAL):
                store.add(self.key, 1)
                self._silence = 0

    def _tend(self) -> None:
        while not self._has_ended.is_set():
            with suppress(OSError):
                self._unrenewed = 0 if self._lease.tend() else math.inf
            self._has_ended.wait(_INTERVAL)

    def _watch(self) -> None:
        """The main thread may be stuck in a call on the store, so the ranks are killed from here."""
        while not self._has_ended.wait(_INTERVAL):
            self._silence += _INTERVAL
            self._unrenewed += _INTERVAL
            self.has_lost_lease |= self._unrenewed > self._timeout and not self.has_all_nodes
            if self._silence > self._timeout or self.has_lost_lease:
                self._disconnect()
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()

    def _disconnect(self) -> None:
        """Make every call on the store raise, those under way too. torch has no way to close a store."""
        for each in psutil.Process().net_connections("tcp"):
            if each.raddr and each.raddr.port == self._port:
                with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as connection:
                    connection.shutdown(socket.SHUT_RDWR)
