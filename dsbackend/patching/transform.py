"""What a model transform is. `dsbackend/transforms.py` lists them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from dsbackend.config import Config
from dsbackend.distributed.mesh import Mesh
from dsbackend.sharding.dims import ParallelDims

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class JobDescription:
    """What a transform may know while it plans. It holds no process group, so a planner can describe any job."""

    config: Config
    dims: ParallelDims
    device: torch.device
    sums_over_sequence: bool = False  # Whether the gradients of a sequence's ranks are summed, and not averaged.


class Transform(ABC, Generic[Plan]):
    """One change to a model, made in two steps so that a refusal leaves the model as it was."""

    name: str  # It also owns the transform's patches in `patching.forwards`.

    @abstractmethod
    def plan(self, model: nn.Module, job: JobDescription) -> Plan | None:
        """Decide what to change, or raise if the job cannot run.

        It changes nothing, reads no weight and talks to no other rank, so the model may be sharded or on the meta
        device. It sees the model as it was before any transform.

        Returns:
            What `apply` needs, or None if the job does not use this transform.
        """

    @abstractmethod
    def apply(self, model: nn.Module, plan: Plan, mesh: Mesh, optimizer: Optimizer | None) -> Mapping[str, int] | None:
        """Change the model in place. Every rank calls it, after the transforms that are listed earlier.

        Parameters must keep their identity, because `optimizer` already holds them.

        Returns:
            Optionally, how many modules were changed in each way, for the start-up summary.
        """
