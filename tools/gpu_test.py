"""Runs the tests that are marked `gpu`, in parts that each have a share of the time: `make gpu-test`.

Other arguments go to pytest. The exit status is 0 only if every selected test ran and none failed.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from benchmarks.harness.report import table
from tools import timed_run
from tools.timed_run import TimedRun, last_line, run_command

TEST_SECONDS = 60
PROBE_SECONDS = 45
MAX_LISTED = 8
# A test's later state replaces an earlier one, in this order.
STATES = ["not run", "unfinished", "skipped", "passed", "failed"]

_MEET_ON_NCCL = """
import torch.distributed
from tests.support.ranks import Ranks
with Ranks(2) as ranks:
    ranks.run(torch.distributed.barrier)
"""


@dataclass(frozen=True)
class Part:
    name: str
    share: int  # Of the time that is left. What a part does not use goes to the later ones.
    arguments: Sequence[str]
    variables: dict[str, str] = field(default_factory=dict)
    parallel: bool = True


_KERNELS = ["tests/kernels", "tests/fused", "tests/optim"]
_HUGE = "tests/kernels/test_huge_tensors.py"
PARTS = [
    Part("huge-tensors", 1, [_HUGE], parallel=False),  # Each takes 17 GiB.
    Part("jobs", 2, ["tests/gpu"]),
    Part("kernels", 2, [*_KERNELS, f"--ignore={_HUGE}"]),
    Part("delays", 2, ["tests/gpu", "tests/offload"], {"DSBACKEND_TEST_DELAYS": "1"}),
    Part("rest", 3, ["tests", *(f"--ignore={folder}" for folder in ["tests/gpu", *_KERNELS])]),
]


@dataclass
class Outcome:
    part: Part
    seconds: float
    counts: Counter[str]
    problems: list[str]

    @property
    def row(self) -> dict[str, object]:
        counts = {state: self.counts[state] for state in reversed(STATES)}
        return {"part": self.part.name, **counts, "seconds": f"{self.seconds:.0f}"}


def read_progress(path: Path) -> dict[str, tuple[str, str]]:
    """Each test's last state, with the reason for a failure."""
    tests: dict[str, tuple[str, str]] = {}
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # The last may have been cut off.
    for test, state, reason in map(json.loads, lines):
        if test not in tests or STATES.index(state) > STATES.index(tests[test][0]):
            tests[test] = state, reason
    return tests


def run_part(part: Part, logs: Path, seconds: float, workers: int, pytest_arguments: Sequence[str]) -> Outcome:
    log, progress = logs / f"{part.name}.log", logs / f"{part.name}.jsonl"
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not slow", "--continue-on-collection-errors"]
    command += ["-p", "tools.pytest_selection", "--gpu-files", f"--progress={progress}"]
    # Only the end of its process stops a test that hangs in a kernel. xdist then starts another worker.
    command += ["-p", "pytest_timeout", f"--timeout={TEST_SECONDS}", "--timeout-method=thread"]
    command += ["-p", "xdist.plugin", f"-n{workers if part.parallel else 1}", "--maxschedchunk=1"]
    command += ["--max-worker-restart=100", "-v", *part.arguments, *pytest_arguments]
    start = time.monotonic()
    status = run_command(command, log, seconds, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **part.variables})

    tests = read_progress(progress)
    failures = {test: reason for test, (state, reason) in tests.items() if state == "failed"}
    # pytest prints its tracebacks last, so a run that was cut short has none.
    with log.open("a") as file:
        file.writelines(f"\n\nFAILED {test}\n{reason}\n" for test, reason in failures.items() if status is None)
    problems = [f"`{test}`: {last_line(reason)}" for test, reason in failures.items()]
    if status is None:
        running = [f"`{test}`" for test, (state, _) in tests.items() if state == "unfinished"]
        problems.insert(0, f"Stopped after {seconds:.0f} s, in {', '.join(running) or 'no test'}.")
    elif status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not failures:
        problems.append(f"pytest ended with status {status}: {last_line(log.read_text())}")
    return Outcome(part, time.monotonic() - start, Counter(state for state, _ in tests.values()), problems)


def choose_backend(run: TimedRun) -> tuple[str, bool]:
    """Falls back to gloo if two ranks cannot meet on NCCL, or every later test would fail for that one reason."""
    if run.device == "cpu" or os.environ.get("DSBACKEND_TEST_BACKEND") == "gloo":
        return "Ranks that share a device use gloo.", True
    log = run.logs / "nccl.log"
    status = run_command([sys.executable, "-c", _MEET_ON_NCCL], log, min(PROBE_SECONDS, run.left()))
    if status == 0:
        return f"Ranks use {'an imitation of ' if run.is_rehearsal else ''}NCCL, also where they share a card.", True
    os.environ["DSBACKEND_TEST_BACKEND"] = "gloo"
    reason = "no answer in time" if status is None else last_line(log.read_text())
    return f"**Two ranks could not meet on NCCL** ({reason}). Ranks that share a card use gloo instead.", False


def sections_of(backend: str, outcomes: list[Outcome]) -> list[str]:
    sections = [backend, table([outcome.row for outcome in outcomes])]
    for outcome in outcomes:
        if outcome.problems:
            more = len(outcome.problems) - MAX_LISTED
            lines = [*outcome.problems[:MAX_LISTED], *([f"And {more} more."] if more > 0 else [])]
            sections.append("\n".join([f"## {outcome.part.name}\n", *(f"- {line}" for line in lines)]))
    return sections


def verdict_of(outcomes: list[Outcome], backend_works: bool) -> str:
    counts = sum((outcome.counts for outcome in outcomes), Counter[str]())
    if counts["failed"] or not backend_works:
        return "FAILED"
    return "INCOMPLETE" if not counts["passed"] or any(outcome.problems for outcome in outcomes) else "PASSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    names = [part.name for part in PARTS]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    # Each worker keeps several ranks, and each rank has a CUDA context.
    workers = min(max(len(os.sched_getaffinity(0)) // 3, 1), 5)
    parser.add_argument("--workers", type=int, default=workers, help="tests at a time (default: %(default)s)")
    timed_run.add_arguments(parser)
    options, pytest_arguments = parser.parse_known_args()
    run = TimedRun("gpu-test", options)
    os.environ["DSBACKEND_TEST_DEVICE"] = run.device
    if run.device != "standin":
        pytest_arguments.append("--no-standin")

    backend, backend_works = choose_backend(run)
    parts = [part for part in PARTS if part.name in options.parts]
    outcomes = []
    for index, part in enumerate(parts):
        seconds = run.left() * part.share / sum(later.share for later in parts[index:])
        print(f"Running {part.name}, for at most {seconds:.0f} s", flush=True)
        outcomes.append(run_part(part, run.logs, seconds, options.workers, pytest_arguments))
        run.write_report(["**INCOMPLETE**", *sections_of(backend, outcomes)])
    verdict = verdict_of(outcomes, backend_works)
    run.finish([f"**{verdict}**", *sections_of(backend, outcomes)], verdict == "PASSED")


if __name__ == "__main__":
    main()
