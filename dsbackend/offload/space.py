"""Whether the folders for disk offload can hold what the job will put there."""

import shutil
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsbackend.distributed.group import Group
from dsbackend.errors import OffloadError
from dsbackend.offload.disk import SwapFile


def check_disk_space(needs: Mapping[Path, int], world: Group) -> None:
    """`needs` has this rank's bytes by folder. Every rank calls it, and all raise the same error."""
    ours = [_inspect(folder, nbytes) for folder, nbytes in needs.items()]
    reports = [report for of_rank in world.all_gather_json(ours, "the check of nvme_path") for report in of_rank]
    for report in sorted(reports, key=lambda report: not report["problem"]):
        on_host = [other for other in reports if other["host"] == report["host"]]
        sharers = [other for other in on_host if other["folder"] == report["folder"] or other["disk"] == report["disk"]]
        needed = sum(other["needs"] for other in sharers)
        room = min(other["free"] for other in sharers) + sum(other["held"] for other in sharers)
        if problem := report["problem"] or (room < needed and f"it has only {_size(room)} free"):
            raise OffloadError(
                f"nvme_path {report['folder']!r} on {report['host']} cannot hold the offloaded state: {problem}. "
                f"The ranks that use it need {_size(needed)} in all. Name a folder that can be written and has "
                'that room, or offload to "cpu".'
            )


def _inspect(folder: Path, nbytes: int) -> dict[str, Any]:
    report = {"host": socket.gethostname(), "folder": str(folder), "needs": nbytes}
    try:
        # What `zero.Init` has put there already is given back as the engine takes the weights over.
        held, free = SwapFile.of(folder).reserved, shutil.disk_usage(folder).free
        return report | {"disk": folder.stat().st_dev, "free": free, "held": held, "problem": ""}
    except OSError as error:
        return report | {"disk": str(folder), "free": 0, "held": 0, "problem": error.strerror}


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB ({nbytes:,} bytes)"
