"""How well a job uses its hardware: tokens a second, MFU, peak memory, time lost to the network, and slow ranks.

The ranks exchange their figures on the host, once in an interval. Nothing here waits for the device.
"""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.config import Config
from dsbackend.device.current import is_accelerator, module_of
from dsbackend.device.memory import memory_for
from dsbackend.device.peak_rates import peak_tflops
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.observe.model_flops import ModelFlops, count_flops, has_two_sequences
from dsbackend.observe.stragglers import Stragglers
from dsbackend.observe.units import size_to_string
from dsbackend.observe.wait_timer import Sample, WaitTimer

_LABEL = "the report on speed"
_INTERVAL = 100
_INTERVAL_WITH_MONITOR = 10
_MIN_UPDATES_BETWEEN_SAMPLES = 10  # On an accelerator, where each event costs some microseconds.
_SAMPLES_IN_INTERVAL = 4


class _RankFigures(NamedTuple):
    tokens: int
    token_pairs: int  # Summed over sequences, the square of this rank's part of the length.
    peak_bytes: int
    seconds: float | None  # This and the next are medians over the updates that were timed.
    waiting: float | None


class Performance(NamedTuple):
    """Of all ranks, since the last report. A figure that cannot be known is None."""

    tokens_per_second: float | None
    tflops_per_device: float | None
    mfu: float | None
    peak_memory_bytes: int
    network_wait_ms: float | None
    network_wait_share: float | None
    slow_rank: int | None

    def describe(self) -> str:
        parts = []
        if self.tokens_per_second is not None:
            parts.append(f"tokens/s={self.tokens_per_second:.0f}")
        if self.tflops_per_device is not None:
            parts.append(f"TFLOP/s/device={self.tflops_per_device:.4g}")
        if self.mfu is not None:
            parts.append(f"MFU={self.mfu:.1%}")
        parts.append(f"peak_memory={size_to_string(self.peak_memory_bytes)}")
        if self.network_wait_ms is not None:
            parts.append(f"network_wait={self.network_wait_ms:.1f} ms ({self.network_wait_share:.0%})")
        if self.slow_rank is not None:
            parts.append(f"slow_rank={self.slow_rank}")
        return ", ".join(parts)


class PerformanceMeter:
    """Every rank makes one, before the model is transformed, and calls it alike."""

    def __init__(self, config: Config, model: nn.Module, mesh: Mesh, takes_full_sequences: bool) -> None:
        """`takes_full_sequences` says that the model splits a shared sequence itself, as a pipeline does."""
        self._mesh = mesh
        self._memory = memory_for(mesh.device)
        self._peak_tflops = _peak_tflops(config, mesh.device)
        self._takes_ids = any(hasattr(module, "num_embeddings") for module in model.modules())
        # Tensor-parallel ranks and later stages see the same tokens again.
        self._counts_tokens = not (mesh["tp"].rank or mesh["pp"].rank or (takes_full_sequences and mesh["sp"].rank))
        self._sequence_parts = 1 if takes_full_sequences else mesh["sp"].size

        own = [_interval(config), mesh["pp"].rank, count_flops(model, mesh["tp"].size)]
        intervals, stages, flops = zip(*control.all_gather_json(mesh.world, own, _LABEL), strict=True)
        self._interval: int = intervals[0]  # `steps_per_print` may differ between the ranks.
        by_stage = dict(zip(stages, flops, strict=True))
        self._flops = ModelFlops(*map(sum, zip(*by_stage.values(), strict=True)))
        self._knows_flops = not has_two_sequences(model)
        self._stragglers = Stragglers(stages)

        self._timer = WaitTimer(mesh.device)
        self._updates_between_samples = 1
        if is_accelerator(mesh.device):
            self._updates_between_samples = max(_MIN_UPDATES_BETWEEN_SAMPLES, self._interval // _SAMPLES_IN_INTERVAL)
        self._samples: list[Sample] = []
        self._wait: tuple[float, float] | tuple[None, None] = (None, None)
        self._updates = self._tokens = self._token_pairs = 0
        self._began = 0.0

    def count_tokens(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Take the tokens of a training forward from the shape of its input."""
        if self._counts_tokens and (shape := _token_shape(args, kwargs, self._takes_ids)):
            self._tokens += shape.numel()
            self._token_pairs += shape.numel() * shape[-1]

    def end_update(self) -> Performance | None:
        """On rank 0, at the end of an interval, the job's figures."""
        if not self._interval:
            return None
        self._timer.stop()
        self._samples += self._timer.take()
        self._updates += 1
        performance = None
        if self._updates == 1:  # It warms up, and is left out.
            self._restart()
        elif self._updates % self._interval == 0:
            performance = self._report()
            self._restart()
        if (self._updates - 1) % self._updates_between_samples == 0:
            self._timer.start()
        return performance

    def close(self) -> None:
        self._timer.stop()

    def _restart(self) -> None:
        self._tokens = self._token_pairs = 0
        self._samples.clear()
        self._began = time.perf_counter()

    def _report(self) -> Performance | None:
        world = self._mesh.world
        times = [median(column) for column in zip(*self._samples, strict=True)] or [None, None]
        own = _RankFigures(self._tokens, self._token_pairs, self._memory.peak(), *times)
        by_rank = control.all_gather_json(world, own, _LABEL)
        if world.rank:
            return None
        seconds = time.perf_counter() - self._began
        ranks = [_RankFigures(*figures) for figures in by_rank]

        timed = {
            rank: Sample(each.seconds, each.waiting)
            for rank, each in enumerate(ranks)
            if each.seconds and each.waiting is not None
        }
        if timed:
            waiting = fmean(sample.waiting for sample in timed.values())
            self._wait = (1000 * waiting, waiting / fmean(sample.seconds for sample in timed.values()))
            self._stragglers.compare(timed, self._updates)

        tokens = sum(each.tokens for each in ranks)
        rate = tokens / seconds or None
        tflops = mfu = None
        if rate and self._knows_flops:
            seq_len = sum(each.token_pairs for each in ranks) / tokens * self._sequence_parts
            tflops = rate * self._flops.per_token(seq_len) / world.size / 1e12
            mfu = tflops / self._peak_tflops if self._peak_tflops else None
        peak_bytes = max(each.peak_bytes for each in ranks)
        wait_ms, wait_share = self._wait
        return Performance(rate, tflops, mfu, peak_bytes, wait_ms, wait_share, self._stragglers.slowest)


def _interval(config: Config) -> int:
    if (chosen := config.dsbackend.performance_interval) is not None:
        return chosen
    return config.steps_per_print or (_INTERVAL_WITH_MONITOR if config.monitors.enabled else _INTERVAL)


def _peak_tflops(config: Config, device: torch.device) -> float | None:
    if config.dsbackend.peak_tflops:
        return config.dsbackend.peak_tflops
    return peak_tflops(module_of(device).get_device_properties(device).name) if is_accelerator(device) else None


def _token_shape(args: Sequence[Any], kwargs: Mapping[str, Any], takes_ids: bool) -> torch.Size | None:
    """The (batch, sequence) of transformers' arguments, or of a first argument that holds whole numbers."""
    first = args[0] if args else None
    while isinstance(first, tuple | list) and first:
        first = first[0]
    named = first if isinstance(first, Mapping) else kwargs
    if isinstance(embeddings := named.get("inputs_embeds"), Tensor) and embeddings.dim() == 3:
        return embeddings.shape[:2]
    ids = named.get("input_ids", first if takes_ids else None)
    is_ids = isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32) and not ids.is_nested
    return ids.shape if is_ids and ids.dim() > 1 else None
