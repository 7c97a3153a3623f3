"""Clocks and peak memory, read inside a rank. Linux only."""

import contextlib
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness.ranks import current_device

MIB = 2**20


def timed(work: Callable[[], object]) -> float:
    """Seconds that `work` takes on this rank, from a start that all ranks share until the device is idle."""
    dist.barrier()
    _wait_for_device()
    start = time.perf_counter()
    work()
    _wait_for_device()
    return time.perf_counter() - start


def peak_memory() -> int:
    """Bytes at the highest point since the last reset: allocated on the GPU, or on CPU the whole resident process."""
    return torch.cuda.max_memory_allocated() if current_device().type == "cuda" else peak_host_memory()


def peak_host_memory() -> int:
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())  # Some sandboxes leave it out.
    return 1024 * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def reset_peak_memory() -> None:
    on_gpu = current_device().type == "cuda"
    # A sandbox may refuse it. On a GPU only the host's figure then includes the set-up.
    with contextlib.suppress(OSError) if on_gpu else contextlib.nullcontext():
        Path("/proc/self/clear_refs").write_text("5")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()


def _wait_for_device() -> None:
    if current_device().type == "cuda":
        torch.cuda.synchronize()
