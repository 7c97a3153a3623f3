"""`deepspeed.utils.timer`."""

from dsbackend.helpers.reports import trim_mean
from dsbackend.observe.throughput import ThroughputTimer
from dsbackend.observe.timers import SynchronizedWallClockTimer

__all__ = ["SynchronizedWallClockTimer", "ThroughputTimer", "trim_mean"]

# The names of the three timers that `wall_clock_breakdown` runs in `engine.timers`.
FORWARD_GLOBAL_TIMER = "forward"
BACKWARD_GLOBAL_TIMER = "backward"
STEP_GLOBAL_TIMER = "step"

# Names for timers that user code starts itself.
FORWARD_MICRO_TIMER = "fwd_microstep"
BACKWARD_MICRO_TIMER = "bwd_microstep"
BACKWARD_INNER_MICRO_TIMER = "bwd_inner_microstep"
BACKWARD_INNER_GLOBAL_TIMER = "bwd_inner"
BACKWARD_REDUCE_MICRO_TIMER = "bwd_allreduce_microstep"
BACKWARD_REDUCE_GLOBAL_TIMER = "bwd_allreduce"
STEP_MICRO_TIMER = "step_microstep"
