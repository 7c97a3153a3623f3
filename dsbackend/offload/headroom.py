"""How much more host memory this process's node and cgroups would allow."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dsbackend.device.node import kernel_figure

# For cgroups of versions 2 and 1, by their controllers in /proc/self/cgroup: the mount, the files of the limit and of
# the usage, and the entry of memory.stat for the part of the usage that is idle page cache.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def host_headroom() -> int:
    """In bytes, and 0 if the system does not say."""
    try:
        return max(min([kernel_figure("/proc/meminfo", "MemAvailable"), *_cgroup_headrooms()]), 0)
    except (OSError, ValueError):
        return 0


def _cgroup_headrooms() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit, usage, idle = _CGROUPS[controllers]
        for group in (Path(f"{mount}{level}") for level in (Path(name), *Path(name).parents)):
            with suppress(OSError, ValueError):  # This level sets no limit.
                free = int((group / limit).read_text()) - int((group / usage).read_text())
                stats = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                yield free + int(stats.get(idle, 0))
