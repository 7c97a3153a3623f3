"""What torch's flight recorder knows of this rank's collectives.

On a GPU the host runs ahead of a collective that hangs, and stops only at its next wait for the device. So its stack
does not show the collective, and only the recorder does.
"""

import os
from typing import Any, NamedTuple

import torch

from dsbackend._torch_private import dump_flight_recorders

_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # The first is known since torch 2.8.
_SIZE = "2000"  # The default of later releases.


class GroupStatus(NamedTuple):
    """The numbers of a process group's latest operations."""

    enqueued: str
    completed: str

    @property
    def is_pending(self) -> bool:
        return self.enqueued != self.completed


def turn_on() -> None:
    """Older releases of torch record only on request. Call it before the first process group is made."""
    if not any(name in os.environ for name in _SIZE_VARIABLES):
        os.environ[_SIZE_VARIABLES[0 if torch.__version__ >= "2.8" else 1]] = _SIZE


def statuses() -> list[GroupStatus]:
    """This is cheap, and safe beside a job that runs."""
    return [
        GroupStatus(group["last_enqueued_collective"], group["last_completed_collective"])
        for dump in dump_flight_recorders(with_entries=False)
        for group in (dump.get("pg_status") or {}).values()
    ]


def oldest_unfinished() -> str:
    """The name of that operation, if there is one. Call it only while the statuses stand still.

    torch queries each unfinished operation's CUDA events for it, outside its lock. That would break another thread's
    capture of a CUDA graph, and may read an event that is being freed.
    """
    for dump in dump_flight_recorders(with_entries=True):
        for entry in _unfinished(dump.get("entries") or []):
            number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
            return f"{entry['profiling_name']} number {number} of process group {entry['process_group'][0]}"
    return ""


def _unfinished(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those behind the last that has ended in their group.

    NCCL never ends the entries of a batch, as from `batch_isend_irecv`, but only one that follows them for the whole.
    """
    last_ended = {
        entry["pg_id"]: index
        for index, entry in enumerate(entries)
        if entry["retired"] or entry["state"] == "completed"
    }
    return [entry for index, entry in enumerate(entries) if index > last_ended.get(entry["pg_id"], -1)]
