"""Which node leads an elastic job: it hosts the rendezvous, and decides what follows each attempt.

Note [One leader]: a node cannot tell a leader that is dead from one that is cut off, and two halves of a job must not
both write checkpoints. A vote would leave a job of two hosts without a majority, so a shared folder decides.

The leader keeps rewriting the file `term-N` there. If it has failed to for the heartbeat timeout, it kills its ranks.
A node that has seen no change for as long creates `term-N+1`, which only one can. Its rendezvous then waits as long
again for the old leader, so the old ranks have ended well before new ones start. No clocks are compared.
"""

import json
import math
import os
import re
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from dsbackend.environment import address_towards
from dsbackend.errors import CommunicationError
from dsbackend.launch.job import Job
from dsbackend.launch.signals import Signals
from dsbackend.launch.store import JOIN_SECONDS, is_listening, node_0_is_unreachable
from dsbackend.log import logger

_LOOK_SECONDS = 0.5


class Leader(NamedTuple):
    node_rank: int
    address: str
    port: int  # 0 if this node has just become the leader, and has yet to choose one.


class _Record(NamedTuple):
    term: int
    leader: Leader | None = None  # None while the file is being written.
    renewals: int = 0
    is_released: bool = False


class Lease:
    """Node 0 leads first. Another may lead once it has seen a leader's writes, and so knows the folder is shared."""

    def __init__(self, job: Job, node_rank: int, master_port: int) -> None:
        self.folder = Path(job.rendezvous_dir, quote(f".dsbackend-rendezvous-{job.master_addr}-{master_port}", safe=""))
        self._job = job
        self._node_rank = node_rank
        self._first = Leader(0, job.master_addr, master_port)
        self._witness = self.folder / f"seen-by-{node_rank}"
        self._own: _Record | None = None
        self._seen: _Record | None = None
        self._changed_at = math.inf
        self._is_live = False  # Whether the record has changed since the search for a leader began.
        self._has_taken_part = False

    @property
    def may_lead(self) -> bool:
        with suppress(OSError):  # A copy of the folder, as rsync makes, has another inode.
            return self._node_rank == 0 or self._witness.read_text() == str(self.folder.stat().st_ino)
        return False

    def find_leader(self, signals: Signals) -> Leader | None:
        """Wait until a node leads, which may be this one. None if a signal came first."""
        if len(self._job.nodes) == 1:
            return None if signals.stop else self._first
        self._own, self._seen, self._is_live = None, None, False
        give_up_at = time.monotonic() + JOIN_SECONDS
        while not signals.stop:
            if self._has_taken_part and _is_missing(self.folder):
                raise CommunicationError(f"The job has ended without this host, or {self.folder} has been deleted.")
            record = self._look()
            leader = record.leader if record and self._is_live and not record.is_released else None
            if leader and leader.node_rank != self._node_rank and is_listening(leader.address, leader.port):
                return leader
            is_vacant = self.may_lead and self._is_vacant(record)
            if self._node_rank > 0 and (is_vacant or not self.may_lead) and is_listening(*self._first[1:]):
                return self._first
            if is_vacant and self._look() == record and (leader := self._claim(record.term + 1 if record else 0)):
                return leader
            if not self.may_lead and time.monotonic() > give_up_at:
                raise node_0_is_unreachable(*self._first[1:])
            time.sleep(_LOOK_SECONDS)
        return None

    def announce(self, leader: Leader) -> None:
        """The next renewal tells the others where this node listens."""
        self._own = self._own and self._own._replace(leader=leader)

    def tend(self) -> bool:
        """Renew the lease, or on another node watch for its renewal. False if this node has been succeeded.

        Raises:
            OSError: The lease could not be renewed this time.
        """
        if not (own := self._own):
            if not (self._has_taken_part or len(self._job.nodes) == 1):
                self._look()
            return True
        self._own = own = own._replace(renewals=own.renewals + 1)
        try:
            self._write(own)
            return self._terms()[-1:] == [own.term]
        except FileNotFoundError:
            return False

    def release(self) -> None:
        """This node's ranks have ended, so a successor need not wait."""
        if self._own:
            with suppress(OSError):
                self._write(self._own._replace(is_released=True))

    def remove(self) -> None:
        """The job has ended, and a node that was cut off must not start it again."""
        if self._own:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _is_vacant(self, record: _Record | None) -> bool:
        if record is None:
            return self._node_rank == 0 and not self._has_taken_part
        unchanged_for = time.monotonic() - self._changed_at
        if self._node_rank > 0 and not self._has_taken_part:  # It may be an earlier job's, so node 0 goes first.
            return unchanged_for > 2 * self._job.heartbeat_timeout
        return record.is_released or unchanged_for > self._job.heartbeat_timeout

    def _look(self) -> _Record | None:
        """The newest record, or None if none can be read."""
        try:
            term = self._terms()[-1]
            text = self._file(term).read_bytes()
        except (OSError, IndexError):
            self._changed_at = time.monotonic()
            return None
        try:
            (node_rank, address, port), renewals, is_released = json.loads(text)
            record = _Record(term, Leader(node_rank, address, port), renewals, is_released)
        except (ValueError, TypeError):
            record = _Record(term)
        if record != self._seen:
            if self._seen:
                self._is_live = self._has_taken_part = True
                with suppress(OSError):
                    if not self.may_lead:
                        self._witness.write_text(str(self.folder.stat().st_ino))
            self._seen, self._changed_at = record, time.monotonic()
        return record

    def _claim(self, term: int) -> Leader | None:
        """None if another node was first."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._file(term).touch(exist_ok=False)
            except FileExistsError:
                return None
            *older, newest = self._terms()
            for each in older:  # Their holders notice that at once, whatever their machines have cached.
                self._file(each).unlink(missing_ok=True)
        except OSError as error:
            trouble = f"Cannot write in {self.folder}: {error.strerror}."
            advice = "Name a folder that all hosts share with --rendezvous_dir."
            if not _is_missing(self.folder):  # Another node may lead.
                raise CommunicationError(f"{trouble} {advice}") from None
            logger.warning("%s So the job cannot go on without its first host. %s", trouble, advice)
            return self._first
        if newest != term:
            return None
        self._own, self._has_taken_part = _Record(term), True
        return self._first if self._node_rank == 0 else Leader(self._node_rank, _own_address(self._first.address), 0)

    def _write(self, record: _Record) -> None:
        with self._file(record.term).open("r+") as file:
            file.write(json.dumps(record[1:]))
            file.truncate()

    def _terms(self) -> list[int]:
        return sorted(int(found[1]) for name in os.listdir(self.folder) if (found := re.fullmatch(r"term-(\d+)", name)))

    def _file(self, term: int) -> Path:
        return self.folder / f"term-{term}"


def _is_missing(folder: Path) -> bool:
    """Storage that does not answer is no sign of that."""
    try:
        folder.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _own_address(peer: str) -> str:
    """This host's address on the network that it shares with `peer`, or its name if that of `peer` is gone."""
    with suppress(OSError):
        return address_towards(peer)
    return socket.getfqdn()
