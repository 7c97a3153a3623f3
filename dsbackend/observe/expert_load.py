"""How many tokens each expert gets, summed over all ranks, for the monitors."""

from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsbackend._torch_private import current_graph_task_id
from dsbackend.distributed import control
from dsbackend.distributed.group import Group

_ATTRIBUTE = "_ds_expert_load"


class ExpertLoad:
    """One layer's count of the tokens that this rank has sent to each expert in training. It stays on the device."""

    def __init__(self, layer: nn.Module, name: str, num_experts: int) -> None:
        self.name = name
        self.num_experts = num_experts
        self.is_wanted = False
        self._counts: Tensor | None = None
        vars(layer)[_ATTRIBUTE] = self

    def add(self, counts: Tensor) -> None:
        if self.is_wanted and current_graph_task_id() == -1:  # A recomputation would count its tokens again.
            self._counts = counts if self._counts is None else self._counts + counts

    def take(self) -> Tensor:
        """The counts since the last call, on the host."""
        counts, self._counts = self._counts, None
        return torch.zeros(self.num_experts, dtype=torch.int64, device="cpu") if counts is None else counts.cpu()


class LoadReport:
    """Sums the layers' counts over the ranks. Pipeline stages have different layers, or none."""

    def __init__(self, model: nn.Module, world: Group) -> None:
        self._loads: list[ExpertLoad] = [vars(each)[_ATTRIBUTE] for each in model.modules() if _ATTRIBUTE in vars(each)]
        self._world = world
        for load in self._loads:
            load.is_wanted = True

    @cached_property
    def _sizes(self) -> dict[str, int]:
        own = {load.name: load.num_experts for load in self._loads}
        by_rank = control.all_gather_json(self._world, own, "the load on the experts")
        return {name: size for sizes in by_rank for name, size in sizes.items()}

    def take(self) -> dict[str, float]:
        """Each expert's share of its layer's tokens since the last call, by its tag. Every rank calls it."""
        if not self._sizes:
            return {}
        totals = torch.zeros(sum(self._sizes.values()), dtype=torch.int64, device="cpu")
        by_layer = dict(zip(self._sizes, totals.split(list(self._sizes.values())), strict=True))
        for load in self._loads:
            by_layer[load.name] += load.take()
        dist.all_reduce(totals, group=self._world.host)
        values = {}
        for name, counts in by_layer.items():
            if counts.any():
                shares = (counts / counts.sum()).tolist()
                values[f"Train/Experts/{name}/max_over_mean"] = max(shares) * len(shares)
                values |= {f"Train/Experts/{name}/expert_{index}": share for index, share in enumerate(shares)}
        return values
