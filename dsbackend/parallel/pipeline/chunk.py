"""A chunk: consecutive layers that a stage runs in one go."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from dsbackend._torch_private import tree_flatten, tree_unflatten
from dsbackend.checkpointing import non_reentrant_checkpoint


@dataclass
class Chunk:
    start: int  # The index of its first layer in the whole model.
    functions: list[Callable[[Any], Any]] = field(default_factory=list)
    num_forwards: int = 0

    @property
    def indices(self) -> range:
        return range(self.start, self.start + len(self.functions))


def checkpointed(checkpoint: Callable[..., Any], function: Callable[[Any], Any], value: Any) -> Any:
    """Run `function(value)` through `checkpoint`, flattened, because a reentrant one misses nested tensors."""
    leaves, structure = tree_flatten(value)
    output_structure = None
    if not any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves):
        checkpoint = non_reentrant_checkpoint  # A reentrant one would leave these layers untrained.

    def flat_function(*inputs: Any) -> tuple[Any, ...]:
        nonlocal output_structure
        outputs, output_structure = tree_flatten(function(tree_unflatten(inputs, structure)))
        return tuple(outputs)

    outputs = checkpoint(flat_function, *leaves)
    assert output_structure is not None
    return tree_unflatten(outputs if isinstance(outputs, tuple) else [outputs], output_structure)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)
