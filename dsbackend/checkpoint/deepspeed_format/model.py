"""The weights in DeepSpeed's model, layer and expert files, before the optimizer's state is added to them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from dsbackend.checkpoint.contents import BUFFER, FROZEN, WEIGHT, Tensor
from dsbackend.checkpoint.deepspeed_format.archive import Archive, Stored


@dataclass
class Weights:
    """A state dict, with tied tensors once. Parameters count as frozen until the optimizer is found to hold them."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    stored: dict[str, Stored] = field(default_factory=dict)
    extra_state: dict[str, Any] = field(default_factory=dict)

    def add(self, archive: Archive, state_dict: dict[str, Any], buffer_names: Iterable[str], prefix: str = "") -> None:
        buffers = set(buffer_names)
        first_names: dict[object, str] = {}
        for key, value in state_dict.items():
            name = prefix + key
            if not isinstance(value, torch.Tensor) or key.rpartition(".")[2] == "_extra_state":
                self.extra_state[name] = value
                continue
            place = (value.data_ptr(), value.shape, value.stride(), value.dtype) if value.numel() else name
            if (first := first_names.setdefault(place, name)) != name:
                self.tensors[first].aliases.append(name)
                continue
            self.stored[name] = archive.find(value)
            array = self.stored[name].array()
            kind = BUFFER if name in buffers else FROZEN
            self.tensors[name] = Tensor(array.shape, array.dtype, kind, arrays={WEIGHT: array})

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: self.stored[name].tensor for name, tensor in self.tensors.items() if tensor.kind != BUFFER}


def rounds_to(master: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether `weight` is the low-precision copy of `master`, judged by both ends so that little is read."""
    if master.numel() != weight.numel():
        return False
    master, weight = master.detach().reshape(-1), weight.detach().reshape(-1)
    return all(torch.equal(master[end].to(weight.dtype), weight[end]) for end in (slice(1024), slice(-1024, None)))
