"""The device that this rank computes on."""

import os

import torch

from dsbackend.errors import UnsupportedError


def device_type() -> str:
    """`DS_ACCELERATOR` if it is set, else CUDA where there is a GPU."""
    chosen = os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.is_available() else "cpu")
    if chosen not in ("cpu", "cuda"):
        raise UnsupportedError(f'DS_ACCELERATOR is "{chosen}", but dsbackend runs on "cuda" and "cpu" only.')
    return chosen


def select_device() -> torch.device:
    """Make this rank's device the current one, and return it."""
    if device_type() == "cpu":
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        # A scheduler may show each rank only its own GPU, and gloo ranks may share one.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
