"""Weights of which several stages hold a copy. The engine sums their gradients, and so keeps the copies equal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.checkpoint.contents import copy_name
from dsbackend.comm.mesh import make_group
from dsbackend.comm.transport import Group
from dsbackend.errors import ConfigError
from dsbackend.parallel.names import set_names
from dsbackend.parallel.slices import amend
from dsbackend.pipeline.specs import Layer, TiedLayerSpec
from dsbackend.pipeline.topology import PipelineParallelGrid
from dsbackend.zero.policy import distribution_of


class Tie(NamedTuple):
    name: str  # In the whole model.
    tensor: Tensor  # This rank's copy.
    group: Group


class Ties:
    """Every rank makes it. Ties come from `TiedLayerSpec`s, and from tensors that built layers or the loss share."""

    def __init__(
        self,
        layers: Sequence[Layer],
        stages: Sequence[int],
        tied_modules: Mapping[str, nn.Module],
        loss_fn: Any,
        grid: PipelineParallelGrid,
    ) -> None:
        """`stages` gives each layer's."""
        self._grid = grid
        self._ties: list[Tie] = []
        self._own_names: dict[Tensor, str] = {}  # For what a tied module does not tie, on its later stages.

        indices_by_key = defaultdict(list)
        for index, layer in enumerate(layers):
            if isinstance(layer, TiedLayerSpec):
                indices_by_key[layer.key].append(index)
        for key, indices in indices_by_key.items():
            if group := self._group_of({stages[index] for index in indices}):
                own = next(index for index in indices if stages[index] == grid.stage_id)
                self._tie_module(layers[own], tied_modules[key], group)

        self._names: dict[Tensor, list[str]] = defaultdict(list)  # Of the built layers' tensors, on all stages.
        holders: dict[Tensor, set[int]] = defaultdict(set)  # The stages that have each.
        users = [(str(index), layer, {stages[index]}) for index, layer in enumerate(layers)]
        users.append(("loss_fn", loss_fn, set(range(grid.pipe_parallel_size))))
        for prefix, module, held_by in users:
            for name, tensor in named_tensors(module, remove_duplicate=False):
                self._names[tensor].append(f"{prefix}.{name}")
                holders[tensor].update(held_by)
        for tensor, held_by in holders.items():
            if group := self._group_of(held_by):
                self._ties.append(Tie(self._names[tensor][0], tensor, group))

    @torch.no_grad()
    def synchronize(self) -> None:
        """Give every copy the values of the first stage's."""
        for name, tensor, group in self._ties:
            shapes = group.share([list(tensor.shape), str(tensor.dtype)], f"the tying of {name}")
            if any(shape != shapes[0] for shape in shapes):
                raise ConfigError(f"The tied weight {name} differs between its stages: {shapes}.")
            values = tensor.detach().to(group.device).contiguous()
            group.broadcast(values, f"the tied weight {name}").wait()
            tensor.copy_(values)

    def mark(self) -> None:
        """Tell the engine and checkpoints, once the layers' places are final."""
        for name, tensor, group in self._ties:
            before = distribution_of(tensor)
            if not before.tie:
                amend(tensor, summed_over=(*before.summed_over, group), tie=name)
                if not before.full_name:
                    set_names(tensor, self._names.get(tensor, [name]))
        for tensor, name in self._own_names.items():
            amend(tensor, full_name=name)

    def _tie_module(self, spec: Any, module: nn.Module, group: Group) -> None:
        tensors = dict(named_tensors(module, remove_duplicate=False))
        for attribute in spec.tied_weight_attr:
            if attribute not in tensors:
                raise ConfigError(
                    f"The tied layer {spec.key!r} has no weight {attribute!r}. Set tied_weight_attr to some of: "
                    f"{', '.join(tensors)}."
                )
            self._ties.append(Tie(f"tied_modules.{spec.key}.{attribute}", tensors[attribute], group))
        if group.rank:
            # The module's other tensors go their own way on each stage, so checkpoints need a name for each copy.
            tied = {tensors[attribute] for attribute in spec.tied_weight_attr}
            for name, tensor in tensors.items():
                if tensor not in tied:
                    self._own_names.setdefault(tensor, copy_name(f"tied_modules.{spec.key}.{name}", group.rank))

    def _group_of(self, stages: set[int]) -> Group | None:
        """These stages of this rank's pipeline, if it is one of several."""
        if len(stages) < 2:
            return None
        partition = []
        for ranks in self._grid.pipe_groups:
            partition.append([ranks[stage] for stage in sorted(stages)])
            partition += [[rank] for stage, rank in enumerate(ranks) if stage not in stages]
        group = make_group(partition, self._grid.pipeline.device)
        return group if self._grid.stage_id in stages else None


def named_tensors(module: Any, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers of a module; none for anything else."""
    if not isinstance(module, nn.Module):
        return iter(())
    options = {"remove_duplicate": remove_duplicate}
    return chain(module.named_parameters(**options), module.named_buffers(**options))  # type: ignore[arg-type]
