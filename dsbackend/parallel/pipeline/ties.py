"""Weights of which several stages hold a copy. The engine sums their gradients, and so keeps the copies equal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.distributed import control
from dsbackend.errors import ConfigError
from dsbackend.parallel.pipeline.specs import Layer, TiedLayerSpec
from dsbackend.parallel.pipeline.topology import PipelineParallelGrid
from dsbackend.sharding.dims import Subset
from dsbackend.sharding.spec import Partial, copy_name, set_global_name, set_spec, spec_of


class Tie(NamedTuple):
    name: str  # In the whole model.
    tensor: Tensor  # This rank's copy.
    stages: Subset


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
        """`stages` has the stage of each layer."""
        self._grid = grid
        self._ties: list[Tie] = []
        self._own_names: dict[Tensor, str] = {}  # For what a tied module does not tie, on its later stages.

        tied = {index: layer for index, layer in enumerate(layers) if isinstance(layer, TiedLayerSpec)}
        indices_by_key = defaultdict(list)
        for index, tied_layer in tied.items():
            indices_by_key[tied_layer.key].append(index)
        for key, indices in indices_by_key.items():
            if sharers := self._sharing({stages[index] for index in indices}):
                own = next(index for index in indices if stages[index] == grid.stage_id)
                self._tie_module(tied[own], tied_modules[key], sharers)

        self._names: dict[Tensor, list[str]] = defaultdict(list)  # Of the built layers' tensors, on all stages.
        holders: dict[Tensor, set[int]] = defaultdict(set)  # The stages that have each.
        users = [(str(index), layer, {stages[index]}) for index, layer in enumerate(layers)]
        users.append(("loss_fn", loss_fn, set(range(grid.pipe_parallel_size))))
        for prefix, module, held_by in users:
            for name, tensor in named_tensors(module, remove_duplicate=False):
                self._names[tensor].append(f"{prefix}.{name}")
                holders[tensor].update(held_by)
        for tensor, held_by in holders.items():
            if sharers := self._sharing(held_by):
                self._ties.append(Tie(self._names[tensor][0], tensor, sharers))

    @torch.no_grad()
    def synchronize(self) -> None:
        """Give every copy the values of the first stage's."""
        for name, tensor, stages in self._ties:
            group = self._grid.mesh[stages]
            shapes = control.all_gather_json(group, [list(tensor.shape), str(tensor.dtype)], f"the tying of {name}")
            if any(shape != shapes[0] for shape in shapes):
                raise ConfigError(f"The tied weight {name} differs between its stages: {shapes}.")
            if tensor.is_meta:  # Each stage will read it from the same file.
                continue
            values = tensor.detach().to(group.device).contiguous()
            group.broadcast(values, f"the tied weight {name}").wait()
            tensor.copy_(values)

    def mark(self) -> None:
        """Record the ties in the tensors' sharding specs. Call it once the layers will not move again."""
        for name, tensor, stages in self._ties:
            if not (spec := spec_of(tensor)).tie:
                set_spec(tensor, spec.placed(stages, Partial(tie=name)))
                if not spec.global_name:
                    set_global_name(tensor, *self._names.get(tensor, [name]))
        for tensor, name in self._own_names.items():
            set_global_name(tensor, name)

    def _tie_module(self, spec: TiedLayerSpec, module: nn.Module, stages: Subset) -> None:
        group = self._grid.mesh[stages]
        tensors = dict(named_tensors(module, remove_duplicate=False))
        for attribute in spec.tied_weight_attr:
            if attribute not in tensors:
                raise ConfigError(
                    f"The tied layer {spec.key!r} has no weight {attribute!r}. Set tied_weight_attr to some of: "
                    f"{', '.join(tensors)}."
                )
            self._ties.append(Tie(f"tied_modules.{spec.key}.{attribute}", tensors[attribute], stages))
        if group.rank:
            # The module's other tensors go their own way on each stage, so checkpoints need a name for each copy.
            tied = {tensors[attribute] for attribute in spec.tied_weight_attr}
            for name, tensor in tensors.items():
                if tensor not in tied:
                    self._own_names.setdefault(tensor, copy_name(f"tied_modules.{spec.key}.{name}", group.rank))

    def _sharing(self, stages: set[int]) -> Subset | None:
        """The subset for these stages, or None unless this rank is one of several in it."""
        if len(stages) < 2:
            return None
        subset = Subset(("pp",), tuple(sorted(stages)))
        self._grid.mesh.make_group(subset)  # See Note [Making groups].
        return subset if self._grid.stage_id in stages else None


def named_tensors(module: object, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers of a module; none for anything else."""
    if not isinstance(module, nn.Module):
        return iter(())
    options = {"remove_duplicate": remove_duplicate}
    return chain(module.named_parameters(**options), module.named_buffers(**options))  # type: ignore[arg-type]
