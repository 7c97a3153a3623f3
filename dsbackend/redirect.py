"""The import redirect, which makes `import deepspeed` and DeepSpeed's commands give dsbackend.

It puts `compat/` first on the import path, and `compat/bin` first on PATH.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from dsbackend.errors import UsageError
from dsbackend.nccl import order_nccl_launches

# Tells the commands in compat/bin which interpreter has dsbackend. The first `python` on PATH may be another.
PYTHON_VARIABLE = "DSBACKEND_PYTHON"


def compat_folder() -> Path:
    """The folder that holds our `deepspeed` package: inside an installed dsbackend, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_compat"
    return installed if installed.is_dir() else package.parent / "compat"


def redirect_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to change in `environment` so that a process started with it has the redirect."""
    folder = compat_folder()
    return {
        "PYTHONPATH": _put_first(folder, environment.get("PYTHONPATH", "")),
        "PATH": _put_first(folder / "bin", environment.get("PATH", os.defpath)),
        PYTHON_VARIABLE: sys.executable,
    }


def install() -> None:
    """Make `import deepspeed` give dsbackend, in this process and its children. It is safe to call again.

    Call it before importing transformers, accelerate or Lightning, which check only once whether DeepSpeed is there.
    """
    imported = sys.modules.get("deepspeed")
    location = getattr(imported, "__file__", None)
    if imported is not None and not (location and compat_folder() in Path(location).resolve().parents):
        raise UsageError(
            f"The real DeepSpeed is already imported (from {location}), so it is too late to swap it. Call "
            "dsbackend.install() before any other import, or start the program with `dsbackend exec COMMAND`."
        )
    folder = str(compat_folder())
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    importlib.invalidate_caches()
    os.environ.update(redirect_variables(os.environ))
    order_nccl_launches()


def _put_first(folder: Path, search_path: str) -> str:
    # An empty entry means the working directory, so none may be added.
    entries = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([str(folder), *(entry for entry in entries if entry != str(folder))])
