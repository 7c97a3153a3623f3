"""The agent runs this file for each rank. It prepares the process, then becomes the user's program.

The user's arguments come from a file because the agent would expand `$` in them. Only the standard library is used,
so that it costs a few milliseconds.
"""

import ctypes
import json
import os
import signal
import sys
from typing import TypedDict

_PR_SET_PDEATHSIG = 1


class RankPlan(TypedDict):
    command: list[str]
    variables: dict[str, str]
    cores: list[int] | None
    log_file: str | None


def become(plan: RankPlan) -> None:
    if sys.platform == "linux":
        # A launcher that is killed outright cannot stop its ranks, so the kernel does.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if plan["cores"]:
            os.sched_setaffinity(0, plan["cores"])
    if plan["log_file"]:
        with open(plan["log_file"], "a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    program = plan["command"][0]
    try:
        os.execvpe(program, plan["command"], {**os.environ, **plan["variables"]})
    except OSError as error:
        sys.exit(f"Cannot run {program!r}: {error.strerror}.")


if __name__ == "__main__":
    with open(sys.argv[1]) as plans:
        become(json.load(plans)[int(os.environ["LOCAL_RANK"])])
