"""`engine.full_parameters`: the model's weights one after another, with or without its adapters merged in."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor, nn

from dsbackend._torch_private import own_children, own_parameters, set_own_children, set_own_parameters
from dsbackend.checkpoint.job.names import names_in_model
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UnsupportedError
from dsbackend.patching import peft
from dsbackend.zero.full_tensors import Wait, full_tensors
from dsbackend.zero.own_copies import start_copy
from dsbackend.zero.weight_formats import is_plain


def full_parameters(
    module: nn.Module, mesh: Mesh, merge_lora: bool, prefetch_numel: int
) -> Iterator[tuple[str, Tensor]]:
    """Every rank iterates. A tied parameter comes once, under its first name, as in `named_parameters`."""
    if merge_lora:
        with control.fail_together(mesh.world, "merge the adapters", UnsupportedError):
            merger = _Merger(module)
        tensors = full_tensors(merger.names, mesh, "full_parameters(merge_lora=True)", prefetch_numel, merger.start)
    else:
        names: dict[Tensor, list[str]] = {p: names_in_model(p, [name]) for name, p in module.named_parameters()}
        tensors = full_tensors(names, mesh, "full_parameters()", prefetch_numel)
    for aliases, values in tensors:
        yield aliases[0], values.to(mesh.device)


class _Merger:
    """Runs PEFT's own merge on copies of the layers, so the model and its master weights stay as they are.

    A tensor-parallel rank merges its own shards: a layer's adapters are cut as its weight is.
    """

    def __init__(self, module: nn.Module) -> None:
        self.names: dict[Tensor, list[str]] = {}
        self._layers: dict[Tensor, list[nn.Module]] = defaultdict(list)  # A tied weight may have several.
        self._attributes: dict[nn.Module, dict[Tensor, str]] = defaultdict(dict)  # Those of each base layer.
        self._merged: dict[Tensor, Tensor] = {}  # Biases that were merged with their weights, and are yet to be taken.
        for name, param, layer in peft.weights_after_merge(module):
            self.names.setdefault(param, [peft.merged_name(names_in_model(param, [name])[0])])
            if layer is None or param in self._attributes[layer]:
                continue
            if not is_plain(param):
                raise UnsupportedError(
                    f"Adapters cannot be merged into {name}, which is quantized. Call full_parameters() without "
                    "merge_lora, and send the adapters as they are."
                )
            self._layers[param].append(layer)
            self._attributes[layer][param] = name.rpartition(".")[2]
        self._started: set[Tensor] = set()

    def start(self, param: Tensor) -> Wait:
        layers = self._layers.get(param)
        if not layers:
            return start_copy(param)
        if param in self._started:
            return partial(self._merged.pop, param)
        completed = {each for layer in layers for each in self._attributes[layer] if self._layers[each] == layers}
        self._started |= completed
        params = dict.fromkeys(each for layer in layers for each in layer.parameters())
        waits: dict[Tensor, Wait] = {each: start_copy(each) for each in params}

        def merge() -> Tensor:
            values = {each: wait() for each, wait in waits.items()}
            for layer in layers:
                base = peft.merge_adapters(_copy_with(layer, values))
                values |= {each: getattr(base, name).detach() for each, name in self._attributes[layer].items()}
            self._merged |= {each: values[each] for each in completed}
            return self._merged.pop(param)

        return merge


def _copy_with(module: nn.Module, values: Mapping[Tensor, Tensor]) -> nn.Module:
    """A copy of the module with other parameters. A deep copy would follow its hooks into the engine."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    params = own_parameters(module).items()
    set_own_parameters(twin, {name: None if p is None else nn.Parameter(values[p], False) for name, p in params})
    children = own_children(module).items()
    set_own_children(twin, {name: None if child is None else _copy_with(child, values) for name, child in children})
    return twin
