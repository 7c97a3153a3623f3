"""How much memory this process holds."""

import resource
import sys
from pathlib import Path

from dsbackend.device.current import device_in_use, is_accelerator, module_of
from dsbackend.observe.output import global_rank, show
from dsbackend.observe.units import size_to_string

_STATM = Path("/proc/self/statm")


def memory_usage() -> str:
    """The GPU allocator's figures, if a GPU is in use, and the process's resident memory. It waits for nothing."""
    figures = {}
    if is_accelerator(device := device_in_use()):
        figures["GPU allocated"] = module_of(device).memory_allocated()
        figures["GPU peak"] = module_of(device).max_memory_allocated()
        figures["GPU reserved"] = module_of(device).memory_reserved()
    if _STATM.exists():
        figures["host resident"] = int(_STATM.read_text().split()[1]) * resource.getpagesize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures["host peak"] = max(peak, figures.get("host resident", 0))  # Linux updates the peak a little late.
    return ", ".join(f"{name} {size_to_string(size)}" for name, size in figures.items())


def see_memory_usage(message: str, force: bool = False) -> None:
    """Print rank 0's memory use, and reset its GPU's peak.

    Args:
        message: Goes before the figures.
        force: Unless it is True, nothing is done.
    """
    if force and global_rank() == 0:
        show(f"{message}: {memory_usage()}")
        if is_accelerator(device := device_in_use()):
            module_of(device).reset_peak_memory_stats()
