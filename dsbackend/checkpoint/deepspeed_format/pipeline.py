"""The weights in the layer files of DeepSpeed's pipelines, and the tied modules among them."""

import re
from collections import Counter, defaultdict

import numpy as np
import torch

from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.checkpoint.deepspeed_format.model import Weights, rounds_to
from dsbackend.checkpoint.deepspeed_format.tag_folder import TagFolder
from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.contents import BUFFER, FROZEN, MASTER, TIED, TRAINED, WEIGHT, SavedTensor
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.errors import CheckpointError
from dsbackend.sharding.spec import copy_name

_TIED_NAME = re.compile(rf"{re.escape(TIED)}(?P<key>[^.]+)\.(?P<attribute>.+)")

Module = dict[str, SavedTensor]  # By name within the module.


def read_layers(folder: TagFolder, tensor_rank: int, models: list[Archive]) -> Weights:
    """Every stage's layers, under names that start with the layer's index."""
    weights = Weights()
    buffers = [name for model in models for name in model.get("buffer_names") or ()]
    tied_buffers = [match["attribute"] for name in buffers if (match := _TIED_NAME.fullmatch(name))]
    for (index, rank), file in folder.numbered(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt"):
        if rank == tensor_rank:
            layer = folder.open(file)
            weights.add(layer, layer.content, [*buffers, *(f"{index}.{name}" for name in tied_buffers)], f"{index}.")
    if not weights.tensors:
        raise CheckpointError(f"{folder.path} is a pipeline's checkpoint, but its layer_*-model_states.pt are missing.")
    return weights


class TiedModules:
    """Gives tied modules the names that they have in a job. A layer file has only the index of one of their uses."""

    def __init__(self, weights: Weights, keys: dict[int, str]) -> None:
        """`keys` are those of the tied layers by index, if a job loads the checkpoint."""
        self._weights = weights
        self._keys = keys
        self._holders: Counter[str] = Counter()  # By key, how many stages so far have had the module.

    def placeholders(self, shapes: list[dict[str, tuple[int, ...]]]) -> dict[str, SavedTensor]:
        """Tensors to receive the masters and state that one stage's ZeRO files have under those names."""
        dtype = next(tensor.dtype for tensor in self._weights.tensors.values() if tensor.kind != BUFFER)
        named = (item for group in shapes for item in group.items())
        return {name: SavedTensor(shape, dtype, FROZEN) for name, shape in named if name.startswith(TIED)}

    def adopt(self, placeholders: dict[str, SavedTensor]) -> dict[str, str]:
        """Join them with their layer files, which are known by their values. Returns the names that they have got."""
        modules: dict[str, Module] = defaultdict(dict)
        for name, tensor in placeholders.items():
            _, key, attribute = name.split(".", 2)
            modules[key][attribute] = tensor
        names: dict[str, str] = {}
        for key, trained in modules.items():
            from_files = self._take_files_of(key, trained)
            for attribute, tensor in trained.items():
                if attribute in from_files and MASTER in tensor.arrays:
                    tensor.arrays = {WEIGHT: from_files[attribute].arrays[WEIGHT]} | tensor.arrays
                if attribute in from_files:
                    tensor.aliases = from_files[attribute].aliases
            names |= self._add(key, from_files | trained)
        return names

    def name_by_index(self) -> None:
        """Name the tied layers whose keys no file has: all at ZeRO stage 0, and otherwise the frozen ones."""
        weights = self._weights
        seen = defaultdict[str, list[Module]](list)
        for index, layer in self._layers().items():
            if (key := self._keys.get(index)) is None:
                continue
            self._remove(index, layer, key)
            if not any(_are_same_module(layer, other) for other in seen[key]):
                seen[key].append(layer)
                for attribute, name in zip(layer, self._add(key, layer).values(), strict=True):
                    weights.stored.setdefault(name, weights.stored[f"{index}.{attribute}"])

        # The optimizer's state is matched by position. Tied modules come first there, in the order of their first use.
        prefixes = [f"{TIED}{key}." for _, key in sorted(self._keys.items())]

        def position(name: str) -> int:
            return next((number for number, prefix in enumerate(prefixes) if name.startswith(prefix)), len(prefixes))

        weights.tensors = {name: weights.tensors[name] for name in sorted(weights.tensors, key=position)}

    def _take_files_of(self, key: str, trained: Module) -> Module:
        """One stage's module as its layer files have it. A file that differs in a buffer is left for a later stage."""
        masters = {attribute: _values(tensor, attribute) for attribute, tensor in trained.items()}
        found: Module = {}
        for index, layer in self._layers().items():
            may_be_it = self._keys.get(index) == key or not self._keys
            if may_be_it and self._is_rounded(index, layer, masters) and (not found or _are_same_module(found, layer)):
                self._remove(index, layer, key)
                found = layer
        return found

    def _layers(self) -> dict[int, Module]:
        layers: dict[int, Module] = defaultdict(dict)
        for name, tensor in self._weights.tensors.items():
            if not name.startswith(TIED):
                index, _, attribute = name.partition(".")
                layers[int(index)][attribute] = tensor
        return layers

    def _is_rounded(self, index: int, layer: Module, masters: dict[str, torch.Tensor]) -> bool:
        if any(tensor.kind == TRAINED for tensor in layer.values()) or not masters.keys() <= layer.keys():
            return False
        return all(
            rounds_to(master, self._weights.stored[f"{index}.{name}"].tensor) for name, master in masters.items()
        )

    def _remove(self, index: int, layer: Module, key: str) -> None:
        for attribute, tensor in layer.items():
            del self._weights.tensors[f"{index}.{attribute}"]
            tensor.aliases = [f"{TIED}{key}.{alias.partition('.')[2]}" for alias in tensor.aliases]
        extra_state = self._weights.extra_state
        for name in [name for name in extra_state if name.startswith(f"{index}.")]:
            extra_state.setdefault(f"{TIED}{key}.{name.partition('.')[2]}", extra_state.pop(name))

    def _add(self, key: str, module: Module) -> dict[str, str]:
        """What differs from the first stage's module is not tied, and is kept as this stage's copy."""
        tensors = self._weights.tensors
        names = {}
        for attribute, tensor in module.items():
            name = f"{TIED}{key}.{attribute}"
            is_copy = name in tensors and not _are_equal(tensors[name], tensor)
            names[name] = copy_name(name, self._holders[key]) if is_copy else name
            tensors.setdefault(names[name], tensor)
        self._holders[key] += 1
        return names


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


def _values(tensor: SavedTensor, name: str) -> torch.Tensor:
    values = Reader().read(tensor.best, repr(name))
    return torch.from_numpy(dtypes.cast(values, tensor.best.dtype, "float32", name))


def _are_same_module(first: Module, second: Module) -> bool:
    return first.keys() == second.keys() and all(_are_equal(first[name], second[name]) for name in first)


def _are_equal(first: SavedTensor, second: SavedTensor) -> bool:
    reader = Reader()
    return np.array_equal(reader.read(first.best, "a tied layer"), reader.read(second.best, "a tied layer"))
