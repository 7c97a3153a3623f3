"""Timing contenders in turns, so that drift hits all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

MIN_TURNS, MAX_TURNS = 3, 9
ENOUGH_SECONDS = 3.0  # After this long, MIN_TURNS will do.
TURN_SECONDS = 0.02


def median_seconds(contenders: Mapping[str, Callable[[], object]], device: str) -> dict[str, float]:
    """Each contender's time for one call. A turn repeats a quick one, so that a GPU's queue stays full."""
    for work in contenders.values():
        work()  # It may compile.
    times: dict[str, list[float]] = {name: [] for name in contenders}
    start = time.perf_counter()
    for turn in range(MAX_TURNS):
        if turn >= MIN_TURNS and time.perf_counter() - start > ENOUGH_SECONDS:
            break
        for name, work in contenders.items():
            calls = max(int(TURN_SECONDS / min(times[name], default=TURN_SECONDS)), 1)
            times[name].append(_seconds(work, calls, device))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _seconds(work: Callable[[], object], calls: int, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls
