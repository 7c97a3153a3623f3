"""Whether the folders for disk offload can hold what the job will put there."""

import shutil
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import OffloadError
from dsbackend.offload.disk import SwapFile


class _FolderUse(NamedTuple):
    """What one rank wants of a folder, and what it found there."""

    host: str
    folder: str
    needed_bytes: int
    disk: int | None = None
    free_bytes: int = 0
    reserved_bytes: int = 0
    problem: str | None = None

    def shares_space_with(self, other: "_FolderUse") -> bool:
        is_same_disk = self.disk is not None and self.disk == other.disk
        return self.host == other.host and (self.folder == other.folder or is_same_disk)


def check_disk_space(needs: Mapping[Path, int], world: Group) -> None:
    """Raise on all ranks if a folder cannot be written or is too small. `needs` has this rank's bytes by folder."""
    ours = [_inspect(folder, nbytes) for folder, nbytes in needs.items()]
    everyone = control.all_gather_json(world, ours, "the check of nvme_path")
    uses = [_FolderUse(*use) for of_rank in everyone for use in of_rank]
    with control.fail_together(world, "offload to disk", OffloadError):
        for own in ours:
            _check(own, [use for use in uses if own.shares_space_with(use)])


def _inspect(folder: Path, nbytes: int) -> _FolderUse:
    use = _FolderUse(socket.gethostname(), str(folder), nbytes)
    try:
        # What `zero.Init` has put there already is given back as the engine takes the weights over.
        reserved = SwapFile.of(folder).reserved
        free = shutil.disk_usage(folder).free
        return use._replace(disk=folder.stat().st_dev, free_bytes=free, reserved_bytes=reserved)
    except OSError as error:
        return use._replace(problem=error.strerror or str(error))


def _check(own: _FolderUse, sharers: list[_FolderUse]) -> None:
    needed = sum(use.needed_bytes for use in sharers)
    room = min(use.free_bytes for use in sharers) + sum(use.reserved_bytes for use in sharers)
    problem = next((use.problem for use in sharers if use.problem), None)
    if problem or room < needed:
        raise OffloadError(
            f"nvme_path {own.folder!r} on {own.host} cannot hold the offloaded state: "
            f"{problem or f'it has only {_size(room)} free'}. The ranks that use it need {_size(needed)} in all. "
            'Name a folder that can be written and has that room, or offload to "cpu".'
        )


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB ({nbytes:,} bytes)"
