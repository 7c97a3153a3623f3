"""The model transforms, in the order in which `initialize` applies them.

A new one is a subclass of `patching.transform.Transform` in a file of its own, and a line in this list. A pipeline is
cut before all of them, when its `PipelineModule` is built, but if it is cut from a transformers model they change all
of that on every stage. ZeRO shards what they leave.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from dsbackend.blocks.transform import RepeatedBlocks
from dsbackend.distributed.mesh import Mesh
from dsbackend.fp8.transform import QuantizedProducts
from dsbackend.fused.transform import FusedKernels
from dsbackend.parallel.moe.auto import AutoExpertParallel
from dsbackend.parallel.moe.placement import ExpertParallel
from dsbackend.parallel.pipeline.stage import full_model_of, mark_stage
from dsbackend.parallel.sequence.transform import SequenceParallel
from dsbackend.parallel.tensor.auto.splitting import AutoTensorParallel
from dsbackend.parallel.tensor.replicas import TensorParallelReplicas
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.zero.stored_weights import locate_stored

TRANSFORMS: list[Transform[Any]] = [
    AutoTensorParallel(),
    ExpertParallel(),
    AutoExpertParallel(),
    SequenceParallel(),
    TensorParallelReplicas(),  # After all that shards a parameter, since it makes the others equal across ranks.
    QuantizedProducts(),
    FusedKernels(),
    RepeatedBlocks(),  # Last, so that what is recomputed and compiled includes all other changes to a block.
]


class Planned(NamedTuple):
    transform: Transform[Any]
    plan: object


def plan_transforms(model: nn.Module, job: JobDescription) -> list[Planned]:
    """The plans of the transforms that the job uses. Any of them may refuse, and the model is not changed."""
    plans = [Planned(transform, transform.plan(full_model_of(model), job)) for transform in TRANSFORMS]
    return [planned for planned in plans if planned.plan is not None]


def apply_transforms(
    model: nn.Module, plans: list[Planned], mesh: Mesh, optimizer: Optimizer | None
) -> dict[str, Mapping[str, int]]:
    """Change the model, on every rank. Returns each transform's counts of changed modules, by its name."""
    full = full_model_of(model)
    changes = {transform.name: transform.apply(full, plan, mesh, optimizer) or {} for transform, plan in plans}
    mark_stage(model)
    locate_stored(model.parameters(), mesh, optimizer)
    return changes
