"""Which implementation runs a kernel: C++ for an instruction set, Triton, or the torch reference."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import socket
from collections.abc import Iterator
from types import ModuleType

import torch

from dsbackend_kernels import native
from dsbackend_kernels.triton_cache import use_local_cache

_logger = logging.getLogger("dsbackend.kernels")
_forced: str | None = os.environ.get("DSBACKEND_KERNELS") or None


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a backend in this process, as the variable DSBACKEND_KERNELS does.

    Triton takes CPU tensors only in its interpreter (TRITON_INTERPRET=1).

    Args:
        name: "reference", "triton" or an instruction set, such as "avx2".
    """
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def backend_name(device_type: str) -> str:
    """The backend for tensors on this kind of device.

    Args:
        device_type: "cpu" or "cuda".

    Returns:
        "reference", "triton" or an instruction set.
    """
    return _choose(device_type, _forced)


# What torch.compiler.assume_constant_result does, without the seconds that it takes to import the compiler.
backend_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def implementation(family: str, tensor: torch.Tensor) -> ModuleType:
    """The module whose functions run the kernels of the package `family` on `tensor`'s device."""
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    return _load(family, _choose(device_type, _forced))


def describe() -> dict[str, str]:
    """The state of the kernels on this machine, as lines for a report."""
    cpu = backend_name("cpu")
    if cpu in native.load():
        cpu = f"C++ ({cpu}), {torch.get_num_threads()} threads"
    elif not native.load():
        cpu = "torch reference (slower): the C++ was not built. Install a C++ compiler, then reinstall dsbackend."
    else:
        cpu = f"{cpu} (forced by DSBACKEND_KERNELS)"

    if obstacle := _triton_obstacle():
        gpu = f"torch reference: {obstacle}"
    elif backend_name("cuda") == "triton":
        gpu = f"Triton {importlib.import_module('triton').__version__}"
    else:
        gpu = "reference (forced by DSBACKEND_KERNELS)"
    return {"CPU kernels": cpu, "GPU kernels": gpu}


@functools.cache
def _choose(device_type: str, forced: str | None) -> str:
    known = ["reference", "triton", *native.load()]
    if forced is not None and forced not in known:
        raise ValueError(
            f"The kernel backend {forced!r} is not available here. "
            f"Set DSBACKEND_KERNELS to one of {', '.join(known)}, or unset it."
        )
    if forced == "reference":
        return "reference"
    if device_type == "cuda":
        if forced == "triton":
            use_local_cache()
            return "triton"
        return "reference" if _triton_obstacle() else "triton"
    if device_type != "cpu":
        return "reference"
    if forced is not None and (forced != "triton" or os.environ.get("TRITON_INTERPRET") == "1"):
        return forced
    return next(iter(native.load()), "reference")


@functools.cache
def _load(family: str, backend: str) -> ModuleType:
    if backend == "reference":
        return importlib.import_module(f"{family}.reference")
    if backend == "triton":
        return importlib.import_module(f"{family}.gpu")
    return native.load()[backend]


@functools.cache
def _triton_obstacle() -> str | None:
    """Why Triton cannot run here, or None if it can."""
    if not torch.cuda.is_available():
        return "no GPU was found"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if torch.version.hip is None and torch.cuda.get_device_capability() < (8, 0):
        return "Triton needs compute capability 8.0 or newer"
    use_local_cache()
    try:
        # Triton builds its driver glue with the system's C compiler on first use.
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        obstacle = f"Triton could not start ({error})"
        _logger.warning(
            f"On {socket.gethostname()}, {obstacle}, so this process uses the slower torch kernels. Triton needs a C "
            "compiler, Python's headers and a TRITON_CACHE_DIR that it can write."
        )
        return obstacle
    return None
