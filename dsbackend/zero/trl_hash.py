"""TRL keys its cache of reference log-probabilities by a hash of the model's weights, which stage 3 has partitioned."""

import hashlib
from collections.abc import Callable

from torch import nn

from dsbackend.patching.functions import wrap_function
from dsbackend.zero.gathered import GatheredParameters
from dsbackend.zero.partitioned import Partitioned


def patch_trl_hash() -> None:
    """The trainers import the function by name, so it is wrapped in each of them."""
    for module in ("utils", "dpo_trainer", "kto_trainer"):
        wrap_function(f"trl.trainer.{module}:hash_module", _hash_gathering)


def _hash_gathering(hash_module: Callable[[nn.Module], str], model: nn.Module) -> str:
    """Every rank calls it, as it builds the trainer. Only one tensor is gathered at a time."""
    if not any(isinstance(param, Partitioned) for param in model.parameters()):
        return hash_module(model)
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        with GatheredParameters(tensor):
            holder = nn.Module()
            holder.register_buffer("values", tensor.detach())
            digest.update(hash_module(holder).encode())
    return digest.hexdigest()
