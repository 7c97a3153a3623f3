"""The sections that measure a run: `flops_profiler`, `comms_logger` and `timers`."""

from dsbackend.config.section import Section, honoured, tuning
from dsbackend.config.values import Amount, Count, Integer, Names, PathText


class FlopsProfiler(Section):
    enabled: bool = honoured(False, "Count the floating-point operations of one step.")
    profile_step: Count = honoured(1, "The step to profile.")
    module_depth: Integer = honoured(-1, "How deep in the model to report; -1 for all levels.")
    top_modules: Count = honoured(1, "How many of the costliest modules to name.")
    detailed: bool = honoured(True, "Report every module.")
    output_file: PathText | None = honoured(None, "Write the report here instead of printing it.")
    recompute_fwd_factor: Amount = honoured(0.0, "The share of the forward pass that backward recomputes.")


class CommsLogger(Section):
    strict = True

    enabled: bool = honoured(False, "Record collectives for `comm.log_summary()`.")
    prof_all: bool = honoured(True, "Record every kind of collective.")
    prof_ops: Names = honoured([], "The kinds to record when `prof_all` is false.")
    verbose: bool = honoured(False, "Print each collective as it runs.")
    debug: bool = honoured(False, "Add the caller's name to each record.")


class ThroughputTimer(Section):
    strict = True

    enabled: bool = honoured(True, "Count the steps and measure their time.")
    synchronized: bool = tuning(True, "An update waits for the device anyway, so the timer never does.")


class Timers(Section):
    throughput: ThroughputTimer = honoured(ThroughputTimer(), "The timer of samples per second.")
