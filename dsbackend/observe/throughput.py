"""The timer of samples per second, which user code knows as `engine.tput_timer`."""

import time
from collections.abc import Callable

from dsbackend.config import profiling
from dsbackend.device.current import device_in_use, synchronize
from dsbackend.log import logger
from dsbackend.observe.memory import memory_usage


class ThroughputTimer:
    """Counts micro-batches, updates and epochs, and adds up the seconds between `start` and `stop`.

    Args:
        config: A config's `timers.throughput` section, which is the `timers_config` of a `DeepSpeedConfig`.
        batch_size: The samples in one update.
        start_step: How many updates warm up, and are not timed.
        steps_per_output: Log the rate every this many updates.
        monitor_memory: Whether to log the memory in use with it.
        logging_fn: Takes each line. The default is the library's logger.
    """

    def __init__(
        self,
        config: profiling.ThroughputTimer,
        batch_size: int | None,
        start_step: int = 2,
        steps_per_output: int | None = None,
        monitor_memory: bool = False,
        logging_fn: Callable[[str], None] | None = None,
    ) -> None:
        self.config = config
        self.batch_size = batch_size or 1
        self.start_step = start_step
        self.steps_per_output = steps_per_output
        self.monitor_memory = monitor_memory
        self.logging = logging_fn or logger.info
        self.initialized = self.started = False
        self.epoch_count = self.micro_step_count = self.global_step_count = 0
        self.start_time = self.end_time = self.step_elapsed_time = self.total_elapsed_time = 0.0
        self._timed_samples = 0

    def update_epoch_count(self) -> None:
        """Count an epoch, and start the count of micro-batches again."""
        self.epoch_count += 1
        self.micro_step_count = 0

    def start(self) -> None:
        """Begin a micro-batch."""
        if not self.config.enabled:
            return
        self.initialized = self.started = True
        if self.global_step_count >= self.start_step:
            self.start_time = self._now()

    def stop(self, global_step: bool = False, report_speed: bool = True) -> None:
        """End the micro-batch, if one has begun.

        Args:
            global_step: Whether it ends an update.
            report_speed: Whether to log the rate, if `steps_per_output` says that it is due.
        """
        if not self.started:
            return
        self.started = False
        self.micro_step_count += 1
        self.global_step_count += global_step
        if not self.start_time:
            return
        self.end_time = self._now()
        self.step_elapsed_time += self.end_time - self.start_time
        self.total_elapsed_time += self.end_time - self.start_time
        if global_step:
            self._timed_samples += self.batch_size
            if report_speed and self.steps_per_output and self.global_step_count % self.steps_per_output == 0:
                line = f"epoch={self.epoch_count}, step={self.global_step_count}, "
                line += f"samples/s={self.avg_samples_per_sec():.1f}"
                self.logging(f"{line} | {memory_usage()}" if self.monitor_memory else line)
            self.step_elapsed_time = 0.0

    def avg_samples_per_sec(self) -> float:
        """Return the rate over the timed updates. Before the first it is minus infinity, as in DeepSpeed."""
        seconds = self.total_elapsed_time - self.step_elapsed_time
        return self._timed_samples / seconds if self._timed_samples else float("-inf")

    def _now(self) -> float:
        if self.config.synchronized:
            synchronize(device_in_use())
        return time.perf_counter()
