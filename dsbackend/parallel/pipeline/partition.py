"""Cutting a list of layers into chunks of equal weight."""

import copy
import math
import re
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import tree_leaves, tree_map_only
from dsbackend.device.current import fork_generators, synchronize
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.specs import Layer, TiedLayerSpec, built, name_of
from dsbackend.zero.attributes import full_numel

_PROFILE_RUNS = 4  # The fastest counts, so the first warms up.


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    """The bounds of parts of equal length. The first parts take the remainder."""
    size, remainder = divmod(num_items, num_parts)
    return [part * size + min(part, remainder) for part in range(num_parts + 1)]


def partition_balanced(weights: Sequence[float], num_parts: int) -> list[int]:
    """The bounds of non-empty parts whose heaviest is as light as can be, and which are then as even as can be."""
    if len(weights) <= num_parts:
        return partition_uniform(len(weights), num_parts)
    sums = [0, *accumulate(weights)]
    heaviest, _ = _cheapest_cuts(sums, num_parts, max, limit=math.inf)
    return _cheapest_cuts(sums, num_parts, lambda before, weight: before + weight**2, limit=heaviest)[1]


def _cheapest_cuts(
    sums: Sequence[float], num_parts: int, combine: Callable[[float, float], float], limit: float
) -> tuple[float, list[int]]:
    """Dynamic programming over prefixes. Among equals the latest cut wins, as in DeepSpeed."""
    best: list[tuple[float, list[int]]] = [(0, [0]), *[(math.inf, [])] * (len(sums) - 1)]
    for _ in range(num_parts):
        shorter, best = best, [(math.inf, [])] * len(sums)
        for stop in range(len(sums)):
            for start in reversed(range(stop)):
                weight = sums[stop] - sums[start]
                if weight > limit or combine(0, weight) > best[stop][0]:
                    break
                if (cost := combine(shorter[start][0], weight)) < best[stop][0]:
                    best[stop] = cost, [*shorter[start][1], stop]
    return best[-1]


def weigh(
    layers: Sequence[Layer], method: str, sample_batch: Any, loss_fn: Callable[..., Any] | None, world: Group
) -> list[float] | None:
    """Each layer's weight, the same on every rank. None stands for "uniform"."""
    kind, _, pattern = str(method).partition(":")
    kind = kind.strip().lower()
    if (kind == "profile") != (sample_batch is not None):
        raise ConfigError(
            'partition_method="profile" times the layers on sample_batch=(inputs, labels), so give both or neither.'
        )
    if kind == "uniform":
        return None
    if kind == "type":
        return _matches(layers, pattern)
    if kind == "parameters":
        # Building every layer uses up the same random numbers as DeepSpeed does, so the weights come out the same.
        weights: list[float] = [_count_trainable(built(layer)) for layer in layers]
    elif kind == "profile":
        weights = _time_layers(layers, sample_batch, loss_fn, world.device)
    else:
        raise ConfigError(f'partition_method is {method!r}. Use "parameters", "uniform", "type:REGEX" or "profile".')
    # Timings differ by rank, and so may the sizes of tensor-parallel shards.
    return control.all_gather_json(world, weights if world.rank == 0 else None, "the partitioning of the pipeline")[0]


def _count_trainable(layer: Layer) -> int:
    params = layer.parameters() if isinstance(layer, nn.Module) else ()
    return sum(full_numel(param) for param in params if param.requires_grad)


def _matches(layers: Sequence[Layer], pattern: str) -> list[float]:
    names = [name_of(layer) for layer in layers]
    try:
        weights = [float(bool(re.search(pattern, name, re.IGNORECASE))) for name in names]
    except re.error as error:
        raise ConfigError(f'In partition_method "type:{pattern}" the regular expression is wrong: {error}.') from None
    if not any(weights):
        raise ConfigError(f'partition_method "type:{pattern}" matches none of: {", ".join(dict.fromkeys(names))}.')
    return weights


def _time_layers(
    layers: Sequence[Layer], sample_batch: Any, loss_fn: Callable[..., Any] | None, device: torch.device
) -> list[float]:
    """Seconds for forward and backward, on a copy of one layer at a time. The loss counts towards the last."""
    if not isinstance(sample_batch, tuple | list) or len(sample_batch) < 2:
        raise ConfigError(f"sample_batch must be a pair (inputs, labels), and is a {type(sample_batch).__name__}.")
    value, labels = tree_map_only(Tensor, lambda tensor: tensor.to(device), sample_batch[:2])
    seconds = []
    with fork_generators(device), torch.enable_grad():
        for layer in layers:
            elapsed, value = _time(_scratch_copy(layer, device), value, device)
            seconds.append(elapsed)
        if loss_fn is not None:
            loss_copy = _scratch_copy(loss_fn, device)
            seconds[-1] += _time(lambda outputs: loss_copy(outputs, labels), value, device)[0]
    return seconds


def _scratch_copy(layer: Layer, device: torch.device) -> Callable[..., Any]:
    function = copy.deepcopy(layer) if isinstance(layer, nn.Module) else built(layer)
    if isinstance(function, nn.Module):
        function.to(device)
    if isinstance(layer, TiedLayerSpec) and (forward_fn := layer.forward_fn):
        return lambda inputs: forward_fn(function, inputs)
    return function


def _time(function: Callable[[Any], Any], value: Any, device: torch.device) -> tuple[float, Any]:
    times = []
    for _ in range(_PROFILE_RUNS):
        inputs = tree_map_only(Tensor, lambda old: old.detach().requires_grad_(old.requires_grad).clone(), value)
        start = _clock(device)
        outputs = function(inputs)
        if roots := [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.requires_grad]:
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        times.append(_clock(device) - start)
    return min(times), outputs


def _clock(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()
