"""Timing contenders in turns, so that drift hits all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], device: str, *, turns: int = 7, turn_seconds: float = 0.03
) -> dict[str, float]:
    """Each contender's time for one call. A turn repeats a quick one, so that a GPU's queue stays full."""
    calls = {}
    for name, work in contenders.items():
        work()  # It may compile.
        calls[name] = max(int(turn_seconds / _seconds(work, 1, device)), 1)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, work in contenders.items():
            times[name].append(_seconds(work, calls[name], device))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _seconds(work: Callable[[], object], calls: int, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls
