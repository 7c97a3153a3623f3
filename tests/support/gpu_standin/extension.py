"""Compiles device.cpp once for each version of it, of torch and of Python. All checkouts share the result."""

import hashlib
import importlib.util
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from filelock import FileLock

_NAME = "gpu_standin_device"
_SOURCE = Path(__file__).with_name("device.cpp")
_FLAGS = ["-O0", "-DNDEBUG"]


def build() -> Path:
    """The compiled library. Of several processes that lack it, one compiles and the others wait."""
    if torch.version.cuda or torch.version.hip:
        raise RuntimeError(f"The stand-in GPU needs a CPU build of torch, and this is {torch.__version__}.")
    inputs = (_SOURCE.read_text(), _FLAGS, torch.__version__, sysconfig.get_config_var("SOABI"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsbackend-tests"
    library = cache / f"{_NAME}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    # torch's own lock is a file that a killed build leaves behind. The kernel releases this one.
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _compile(library)
    return library


def load() -> ModuleType:
    spec = importlib.util.spec_from_file_location(_NAME, build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile(library: Path) -> None:
    from torch.utils import cpp_extension  # It is slow to import.

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # torch looks for ninja there.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder, mock.patch.dict(os.environ, PATH=path):
        built = cpp_extension.load(_NAME, [str(_SOURCE)], extra_cflags=_FLAGS, build_directory=folder)
        Path(built.__file__).replace(library)
