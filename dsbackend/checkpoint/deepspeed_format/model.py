"""The weights in DeepSpeed's model, layer and expert files, before the optimizer's state is added to them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dsbackend.checkpoint.deepspeed_format.archive import Archive, Stored
from dsbackend.checkpoint.format.contents import BUFFER, FROZEN, TRAINED, WEIGHT, SavedTensor
from dsbackend.checkpoint.format.tensors import as_dense, fits_in_shards
from dsbackend.errors import CheckpointError

_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."
_END = 1024  # How many elements at each end of a tensor stand for it.


@dataclass
class Weights:
    """A state dict, with tied tensors once. Parameters count as frozen until the optimizer is found to hold them."""

    tensors: dict[str, SavedTensor] = field(default_factory=dict)
    stored: dict[str, Stored] = field(default_factory=dict)
    extra_state: dict[str, Any] = field(default_factory=dict)
    recorded_buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # Such as sparse ones.

    def add(self, archive: Archive, state_dict: dict[str, Any], buffer_names: Iterable[str], prefix: str = "") -> None:
        buffers = {name.replace(_CHECKPOINT_WRAPPER, "") for name in buffer_names}
        first_names: dict[object, str] = {}
        for key, value in state_dict.items():
            name = prefix + key
            if not isinstance(value, torch.Tensor) or key.rpartition(".")[2] == "_extra_state":
                self.extra_state[name] = value
                continue
            if not fits_in_shards(value) and (name in buffers or value.layout is not torch.strided):
                self.recorded_buffers[name] = value
                continue
            place = (value.data_ptr(), value.shape, value.stride(), value.dtype) if value.numel() else name
            if (first := first_names.setdefault(place, name)) != name:
                self.tensors[first].aliases.append(name)
                continue
            self.stored[name] = archive.find(value)
            array = self.stored[name].array()
            kind = BUFFER if name.replace(_CHECKPOINT_WRAPPER, "") in buffers else FROZEN
            self.tensors[name] = SavedTensor(array.shape, array.dtype, kind, arrays={WEIGHT: array})

    def tie(self, shared: dict[str, str]) -> None:
        """Join the names of tensors that do not share memory in the files. `shared` maps an alias to its tensor."""
        for alias, name in shared.items():
            if alias != name and name in self.tensors and (copy := self.tensors.pop(alias, None)):
                self.tensors[name].aliases += [alias, *copy.aliases]

    def keys_of(self, names: Iterable[str]) -> dict[str, str]:
        """The state dict's key for each parameter. A wrapper, such as checkpoint_wrapper, leaves its own part out."""
        keys = {alias: name for name, tensor in self.tensors.items() for alias in (name, *tensor.aliases)}
        found = {name: name for name in names}
        for name in found.keys() - keys.keys():
            found[name] = name.replace(_CHECKPOINT_WRAPPER, "")
            path = found[name].split(".")
            shorter = {".".join(part for part in path if part != left) for left in path[:-1] if not left.isdigit()}
            matches = [key for key in shorter if key in keys and key not in found]
            if found[name] not in keys and len(matches) == 1:
                found[name] = matches[0]
        return found

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: self.stored[name].tensor for name, tensor in self.tensors.items() if tensor.kind != BUFFER}


def read_state_dict(path: Path, trust: bool) -> dict[str, SavedTensor]:
    """The tensors of a bare state dict, which does not say what was trained."""
    archive = Archive(path, trust)
    weights = Weights()
    if not isinstance(archive.content, dict):
        raise CheckpointError(f"{path} holds no state dict. Name a checkpoint's folder or a model's weights.")
    weights.add(archive, archive.content, ())
    tensors = {name: replace(tensor, kind=TRAINED) for name, tensor in weights.tensors.items()}
    return tensors | as_dense(weights.recorded_buffers)


def ends(values: torch.Tensor, dtype: torch.dtype | None = None) -> bytes:
    """Both ends of a tensor, rounded to `dtype`. They tell tensors apart, and little has to be read."""
    flat = values.detach().reshape(-1)
    sample = torch.cat([flat[:_END], flat[-_END:]]).to(dtype or flat.dtype)
    return sample.view(torch.uint8).numpy().tobytes()


def rounds_to(master: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether `weight` is the low-precision copy of `master`."""
    return master.numel() == weight.numel() and ends(master, weight.dtype) == ends(weight)
