"""The state of the random number generators that a training step may draw from."""

import random
from typing import Any

import numpy as np
import torch

from dsbackend.activation_checkpointing.rng import get_cuda_rng_tracker


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    state["tracker"] = get_cuda_rng_tracker().get_states()  # For dropout under tensor parallelism.
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if (device.type == "cuda") != ("cuda" in state):  # The rest belongs to another kind of generator.
        return
    get_cuda_rng_tracker().set_states(get_cuda_rng_tracker().get_states() | state["tracker"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
