"""The weights in the layer files of DeepSpeed's pipelines."""

import re
from collections import defaultdict

import torch

from dsbackend.checkpoint import dtypes
from dsbackend.checkpoint.contents import BUFFER, FROZEN, MASTER, TRAINED, WEIGHT, Tensor
from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.checkpoint.deepspeed_format.model import Weights, rounds_to
from dsbackend.checkpoint.deepspeed_format.tag_folder import TagFolder
from dsbackend.checkpoint.reader import Reader
from dsbackend.errors import CheckpointError

_TIED = re.compile(r"(tied_modules\.[^.]+\.)(.+)")


def read_layers(folder: TagFolder, tensor_rank: int, models: list[Archive]) -> Weights:
    """Every stage's layers, under names that start with the layer's index."""
    weights = Weights()
    buffers = [name for model in models for name in model.get("buffer_names") or ()]
    tied_buffers = [match[2] for name in buffers if (match := _TIED.fullmatch(name))]
    for (index, rank), file in folder.numbered(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt"):
        if rank == tensor_rank:
            layer = folder.open(file)
            weights.add(layer, layer.content, [*buffers, *(f"{index}.{name}" for name in tied_buffers)], f"{index}.")
    if not weights.tensors:
        raise CheckpointError(f"{folder.path} is a pipeline's checkpoint, but its layer_*-model_states.pt are missing.")
    return weights


def tied_placeholders(weights: Weights, shapes: list[dict[str, tuple[int, ...]]]) -> dict[str, Tensor]:
    """ZeRO names a tied module by its key, which no layer file has. These tensors receive its masters and state."""
    dtype = next(tensor.dtype for tensor in weights.tensors.values() if tensor.kind != BUFFER)
    return {
        name: Tensor(shape, dtype, FROZEN) for group in shapes for name, shape in group.items() if _TIED.match(name)
    }


def adopt_tied_layers(weights: Weights, tied: dict[str, Tensor]) -> None:
    """Find the layer files that are copies of each tied module, by their values, and give them the module's name."""
    untrained_layers = defaultdict(list)
    for name in weights.tensors:
        untrained_layers[name.partition(".")[0]].append(name)
    for name, tensor in weights.tensors.items():
        if tensor.kind == TRAINED:
            untrained_layers.pop(name.partition(".")[0], None)

    names: dict[str, str] = {}
    for name, tensor in tied.items():
        match = _TIED.fullmatch(name)
        assert match is not None
        values = Reader().read(tensor.best, repr(name))
        master = torch.from_numpy(dtypes.cast(values, tensor.best.dtype, "float32", name))
        for index, members in untrained_layers.items():
            copy = weights.stored.get(f"{index}.{match[2]}")
            if copy is not None and rounds_to(master, copy.tensor):
                names |= {member: match[1] + member.partition(".")[2] for member in members if member not in names}
    weights.rename(names)
    for name, tensor in tied.items():
        if (layer := weights.tensors.get(name)) and MASTER in tensor.arrays:
            tensor.arrays = {WEIGHT: layer.arrays[WEIGHT]} | tensor.arrays
        weights.tensors[name] = tensor


def has_tied_layers(weights: Weights) -> bool:
    """Whether two layers hold the same matrix. Trained layers do only if they are tied."""
    seen = set()
    for name, parameter in weights.parameters().items():
        if parameter.dim() > 1 and parameter.numel():
            sample = (name.partition(".")[2], parameter.shape, tuple(parameter.reshape(-1)[:256].tolist()))
            if sample in seen:
                return True
            seen.add(sample)
    return False
