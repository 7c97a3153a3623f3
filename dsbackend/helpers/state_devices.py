"""Where an engine's state lies, for programs that check what `offload_states` has done."""

import torch
from torch import Tensor

from dsbackend.engine.engine import DeepSpeedEngine
from dsbackend.errors import UnsupportedError
from dsbackend.optim.update import is_step


def get_state_devices(model: DeepSpeedEngine, state: str) -> set[torch.device]:
    """Find the devices that hold one kind of an engine's state on this rank. State on disk is on none.

    Args:
        model: The engine.
        state: "lp_params", "hp_params" or "optim_states".

    Returns:
        The devices.
    """
    optimizer = model.sharded_optimizer
    tensors: list[Tensor | None]
    if state == "lp_params":
        tensors = [bucket.weights.tensor for bucket in model.runtime.buckets]
    elif state == "hp_params":
        shards = optimizer.shards if optimizer else []
        masters = [buffer for shard in shards for buffer in shard.buffers if buffer not in shard.state.values()]
        tensors = [buffer.tensor for buffer in masters or [shard.bucket.weights for shard in shards]]
    elif state == "optim_states":
        entries = optimizer.state.values() if optimizer else ()
        tensors = [value for entry in entries for name, value in entry.items() if not is_step(name)]
    else:
        raise UnsupportedError(
            f"get_state_devices knows lp_params, hp_params and optim_states, and not {state!r}. Gradients have no "
            "lasting buffers in dsbackend."
        )
    return {tensor.device for tensor in tensors if isinstance(tensor, Tensor)}
