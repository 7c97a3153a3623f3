"""Notes when and why a rank's uncaught exception happened, so that the launcher can tell the cause from its echoes.

Python imports this at start-up, which lets the user's script run as a true `__main__` with no wrapper around it. It may
be any Python (`--no_python`), so only the standard library is used.
"""

import contextlib
import importlib
import os
import sys
import time
import traceback
from types import TracebackType


def _note_uncaught_exception_in(path: str) -> None:
    print_exception, rank_pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if os.getpid() == rank_pid:
            with contextlib.suppress(OSError), open(path, "w", encoding="utf-8", errors="backslashreplace") as note:
                note.write(f"{time.time()}\n{''.join(traceback.format_exception(kind, error, frames))}")
        print_exception(kind, error, frames)

    sys.excepthook = hook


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
    if note_path := os.environ.pop("DSBACKEND_EXCEPTION_NOTE", None):
        _note_uncaught_exception_in(note_path)
