"""Records a rank's uncaught exception and the signals that it catches, for the launcher to read.

Python imports this at start-up, which lets the user's script run as a true `__main__` with no wrapper around it. It may
be any Python (`--no_python`), so only the standard library is used.
"""

import contextlib
import importlib
import os
import signal
import sys
import time
import traceback
from types import TracebackType


def _record_uncaught_exception_in(path: str) -> None:
    """With its time, so that the launcher can tell the cause of a failure from its consequences."""
    print_exception = sys.excepthook
    rank_pid = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if os.getpid() == rank_pid:
            with contextlib.suppress(OSError), open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{time.time()}\n{''.join(traceback.format_exception(kind, error, frames))}")
        print_exception(kind, error, frames)

    sys.excepthook = hook


def _record_caught_signals_in(path: str) -> None:
    """A byte for each, so that the launcher does not pass on a signal that was sent to the rank as well."""
    with contextlib.suppress(OSError):
        signal.set_wakeup_fd(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK))
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _step_aside() -> None:
    """Leave the path as the user had it, for child processes too, and run the `sitecustomize` that this one hid."""
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    entries = os.environ["PYTHONPATH"].split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != folder)
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = this_module


if __name__ == "sitecustomize":
    _step_aside()
    if path := os.environ.pop("DSBACKEND_EXCEPTION_FILE", None):
        _record_uncaught_exception_in(path)
    if path := os.environ.pop("DSBACKEND_SIGNAL_FILE", None):
        _record_caught_signals_in(path)
