"""The observer: the engine reports each phase and step to it, and it drives timers, monitors and profilers."""

import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsbackend.config import Config
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError
from dsbackend.log import log_always, logger
from dsbackend.observe import comms
from dsbackend.observe.expert_load import LoadReport
from dsbackend.observe.flops import FlopsProfiler
from dsbackend.observe.memory import memory_usage
from dsbackend.observe.monitors import MonitorMaster
from dsbackend.observe.output import show
from dsbackend.observe.performance import Performance, PerformanceMeter
from dsbackend.observe.timers import SynchronizedWallClockTimer

_PHASES = ("forward", "backward", "step")
_UNOBSERVED = nullcontext()


@dataclass(frozen=True)
class StepReport:
    """The engine's state after an update, applied or skipped, and after the scheduler's step."""

    global_steps: int
    global_samples: int
    skipped_steps: int
    lrs: Sequence[float]
    loss_scale: float | None
    grad_norm: float | Tensor | None


class Observer:
    """Every rank builds one and calls it alike; only rank 0 reports."""

    def __init__(self, config: Config, module: nn.Module, device: torch.device, rank: int) -> None:
        self.monitor = _open_monitor(config, device, rank)
        self.timers = SynchronizedWallClockTimer(device)
        self._config = config
        self._reports = rank == 0
        self._wants_loss = self._reports and bool(self.monitor.enabled or config.steps_per_print)
        self._breaks_down = self._reports and (config.wall_clock_breakdown or config.memory_breakdown)
        self._loss: Tensor | None = None
        self._memory: dict[str, str] = {}
        self._previous: StepReport | None = None
        self._interval_start: tuple[float, int] | None = None
        self._expert_load: LoadReport | None = None
        self._meter: PerformanceMeter | None = None

        self.flops_profiler = None
        if self._reports and config.flops_profiler.enabled:
            self.flops_profiler = FlopsProfiler(module, None, config.flops_profiler.recompute_fwd_factor)
        self._is_profile_step = self.flops_profiler is not None and config.flops_profiler.profile_step == 0
        self._has_profile = False

        opened = ExitStack()
        opened.callback(self.monitor.close)
        if config.comms_logger.enabled:
            opened.enter_context(comms.recording(config.comms_logger))
        # User code seldom destroys its engine, so this also runs when it is dropped, and at exit.
        self._close = weakref.finalize(self, opened.close)

    def watch_performance(self, module: nn.Module, mesh: Mesh, takes_full_sequences: bool) -> None:
        """Call it before the model is transformed."""
        self._meter = PerformanceMeter(self._config, module, mesh, takes_full_sequences)

    def watch_experts(self, module: nn.Module, world: Group) -> None:
        """Call it once the model's MoE layers are on the mesh."""
        if self.monitor.enabled:
            self._expert_load = LoadReport(module, world)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """A context around "forward", "backward" or "step"."""
        # A forward pass without gradients is evaluation, and no part of a step.
        if not (self._breaks_down or self._is_profile_step) or (name == "forward" and not torch.is_grad_enabled()):
            return _UNOBSERVED
        return _UNOBSERVED if self.timers(name).is_running else self._observing(name)

    def record_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Count the tokens of a training forward."""
        if self._meter:
            self._meter.count_tokens(args, kwargs)

    def record_loss(self, loss: Tensor) -> None:
        """Add a micro-batch's share of the step's loss, without waiting for the device."""
        if self._wants_loss:
            share = loss.detach().to(torch.float32, copy=True).reshape(())
            self._loss = share if self._loss is None else self._loss + share

    def end_step(self, report: StepReport) -> None:
        """Report an update. Call it outside the "step" phase, so that its time is complete."""
        performance = self._meter.end_update() if self._meter else None
        loads = {}
        if self._expert_load and (report.global_steps - 1) % self._config.dsbackend.expert_load_interval == 0:
            loads = self._expert_load.take()
        if not self._reports:
            return
        loss = self._loss
        self._loss = None
        if self.flops_profiler is not None:
            self._advance_profile(self.flops_profiler, report)
        times = self._read_times()
        if self.monitor.enabled:
            self.monitor.write_events(self._events(report, loss, times))
        if loads:
            self.monitor.write_events((tag, value, report.global_samples) for tag, value in loads.items())
        if self._config.steps_per_print:
            self._log_progress(report, loss, self._config.steps_per_print)
        if performance:
            self._report_performance(performance, report)
        if self._config.wall_clock_breakdown:
            parts = " | ".join(f"{name}: {milliseconds:.2f}" for name, milliseconds in times.items())
            show(f"step {report.global_steps} time (ms) | {parts}")
        for name, usage in self._memory.items():
            show(f"step {report.global_steps} memory after {name}: {usage}")
        self._memory.clear()
        self._previous = report

    def close(self) -> None:
        """Close the monitors' files and stop recording collectives. It may be called twice."""
        if self._meter:
            self._meter.close()
        self._close()

    @contextmanager
    def _observing(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            if name == "forward" and self._is_profile_step and not self._has_profile and self.flops_profiler:
                self._has_profile = True
                self.flops_profiler.start_profile()
                stack.callback(self.flops_profiler.stop_profile)
            timer = self.timers(name)
            timer.start()
            try:
                yield
            finally:
                if timer.is_running:  # Reading a timer stops it.
                    timer.stop()
        if self._config.memory_breakdown:
            self._memory[name] = memory_usage()

    def _read_times(self) -> dict[str, float]:
        timers = [self.timers.timers[name] for name in _PHASES if name in self.timers.timers]
        if self._config.wall_clock_breakdown:
            return {timer.name: timer.elapsed_total() for timer in timers if timer.num_intervals}
        for timer in timers:
            timer.reset()
        return {}

    def _advance_profile(self, profiler: FlopsProfiler, report: StepReport) -> None:
        section = self._config.flops_profiler
        if self._has_profile:
            shape = (section.profile_step, section.module_depth, section.top_modules, section.detailed)
            backward = self.timers("backward").mean() / 1000
            step = self.timers("step").elapsed_total(False) / 1000
            try:
                profiler.print_model_profile(*shape, section.output_file, backward_seconds=backward, step_seconds=step)
            except OSError as error:
                logger.warning(f"flops_profiler.output_file cannot be written, so the report follows here: {error}")
                profiler.print_model_profile(*shape, backward_seconds=backward, step_seconds=step)
        self._has_profile = False
        self._is_profile_step = report.global_steps == section.profile_step

    def _events(self, report: StepReport, loss: Tensor | None, times: dict[str, float]) -> list[tuple[str, Any, int]]:
        values: dict[str, Any] = {f"elapsed_time_ms_{name}": milliseconds for name, milliseconds in times.items()}
        if report.lrs:
            values["lr"] = report.lrs[0]
        if self._config.fp16.enabled and report.loss_scale is not None:
            values["loss_scale"] = report.loss_scale
        events = [(f"Train/Samples/{name}", value, report.global_samples) for name, value in values.items()]
        if loss is not None:
            # The loss is that of the weights before the update. It goes first: W&B drops a step that goes back.
            events.insert(0, ("Train/Samples/train_loss", loss, self._samples_before(report)))
        return events

    def _report_performance(self, performance: Performance, report: StepReport) -> None:
        log_always(f"step={report.global_steps}, {performance.describe()}", self._config.log_level)
        figures = performance._asdict().items()
        self.monitor.write_events(
            (f"Train/Performance/{name}", value, report.global_samples) for name, value in figures if value is not None
        )

    def _samples_before(self, report: StepReport) -> int:
        if self._previous is not None and self._previous.global_steps == report.global_steps - 1:
            return self._previous.global_samples
        return report.global_samples - report.global_samples // max(1, report.global_steps)

    def _log_progress(self, report: StepReport, loss: Tensor | None, interval: int) -> None:
        if self._previous is None or self._previous.global_steps != report.global_steps - 1:
            # The first step warms up, and a loaded checkpoint moves the counters: neither counts towards the rate.
            self._interval_start = (time.perf_counter(), report.global_samples)
        if report.global_steps % interval:
            return
        parts = [f"step={report.global_steps}", f"skipped={report.skipped_steps}"]
        if loss is not None:
            parts.append(f"loss={loss.item():.5g}")
        parts.append(f"lr=[{', '.join(f'{float(lr):.4g}' for lr in report.lrs)}]")
        if report.grad_norm is not None:
            parts.append(f"grad_norm={float(report.grad_norm):.4g}")
        if self._config.fp16.enabled and report.loss_scale is not None:
            parts.append(f"loss_scale={report.loss_scale:g}")
        now = time.perf_counter()
        if self._interval_start is not None and report.global_samples > self._interval_start[1]:
            start, start_samples = self._interval_start
            parts.append(f"samples/s={(report.global_samples - start_samples) / (now - start):.1f}")
        self._interval_start = (now, report.global_samples)
        logger.info(", ".join(parts))


def _open_monitor(config: Config, device: torch.device, rank: int) -> MonitorMaster:
    """Only rank 0 opens files, so the others must hear of its failure or they would wait for it in a collective."""
    if not (dist.is_initialized() and config.monitors.enabled):
        return MonitorMaster(config, rank)
    with ExitStack() as on_failure:
        with control.fail_together(Group.world(device), "open the monitors", ConfigError):
            monitor = MonitorMaster(config, rank)
            on_failure.callback(monitor.close)
        on_failure.pop_all()
    return monitor
