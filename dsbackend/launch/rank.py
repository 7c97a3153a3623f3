"""The launcher runs `rank.py CORES COMMAND...` for each rank. It prepares the process, then becomes the command.

Only the standard library is used, so that it costs a few milliseconds.
"""

import ctypes
import json
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def become(command: list[str], cores: list[int] | None) -> None:
    if sys.platform == "linux":
        # A launcher that is killed outright cannot stop its ranks, so the kernel does.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if cores:
            os.sched_setaffinity(0, cores)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]!r}: {error.strerror}.")


if __name__ == "__main__":
    become(sys.argv[2:], json.loads(sys.argv[1]))
