"""Clocks and peak memory, read inside a rank. Linux only."""

import re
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
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")
    if current_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def _wait_for_device() -> None:
    if current_device().type == "cuda":
        torch.cuda.synchronize()
