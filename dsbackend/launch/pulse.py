"""How the nodes of an elastic job notice that one has gone silent.

A host that loses power closes no connection, so its peers would wait in a collective until that times out, and in a
call on the store for longer still. Silence is measured on the listener's own clock.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from torch.distributed import Store

from dsbackend.log import logger

_INTERVAL = 0.5


class Pulse:
    """Counts `key` up in the store. It needs a connection of its own, on which no call waits for a key."""

    def __init__(self, store: Store, timeout: float, last_words: str) -> None:
        self.key = "pulse"
        self._store = store
        self._timeout = timeout
        self._last_words = last_words
        self._silence = 0.0  # It is added up, so that the time for which a scheduler suspends the job does not count.
        self._heard: dict[str, tuple[int, float]] = {}
        self._has_ended = threading.Event()

    @contextmanager
    def beating(self) -> Iterator[None]:
        beat, watch = (threading.Thread(target=work, daemon=True) for work in (self._beat, self._watch))
        beat.start()
        watch.start()
        try:
            yield
        finally:
            self._has_ended.set()
            beat.join(self._timeout)

    def is_silent(self, key: str) -> bool:
        count, now = self._store.add(key, 0), time.monotonic()
        if key not in self._heard or self._heard[key][0] != count:
            self._heard[key] = count, now
        return now - self._heard[key][1] > self._timeout

    def _beat(self) -> None:
        with suppress(RuntimeError):  # The main thread meets the same error, and reports it.
            while not self._has_ended.wait(_INTERVAL):
                self._store.add(self.key, 1)
                self._silence = 0

    def _watch(self) -> None:
        """If the store is silent, the main thread is stuck in a call on it, so the process ends from here."""
        while not self._has_ended.wait(_INTERVAL):
            self._silence += _INTERVAL
            if self._silence > self._timeout:
                logger.error("%s", self._last_words)
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                os._exit(1)
