"""The model transforms, in the order in which `initialize` applies them.

A new one is a subclass of `patching.transform.Transform` in a file of its own, and a line in this list. A pipeline is
cut before all of them, when its `PipelineModule` is built, but if it is cut from a transformers model they change all
of that on every stage. ZeRO shards what they leave.
"""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from dsbackend.blocks.transform import RepeatedBlocks
from dsbackend.distributed.mesh import Mesh
from dsbackend.fused.transform import FusedKernels
from dsbackend.parallel.pipeline.stage import full_model_of, mark_stage
from dsbackend.parallel.tensor.auto.request import request_of
from dsbackend.patching.experts import has_experts_interface
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.patching.transformers import IS_SPLIT
from dsbackend.zero.stored_weights import locate_stored


class Lazy(NamedTuple):
    """A transform that is slow to import. A job that cannot need it neither imports nor plans it."""

    path: str  # "module:class", within dsbackend.
    may_apply: Callable[[nn.Module, JobDescription], bool]

    def load(self) -> Transform[Any]:
        return resolve_name(f"dsbackend.{self.path}")()


def _asks_for_autotp(model: nn.Module, job: JobDescription) -> bool:
    return request_of(model, job.config).size > 1


def _may_have_moe_layers(model: nn.Module, job: JobDescription) -> bool:
    # They may be on another stage, whose groups this one helps to make.
    return job.dims.size("pp") > 1 or any(hasattr(module, "deepspeed_moe") for module in model.modules())


def _may_have_stacked_experts(model: nn.Module, job: JobDescription) -> bool:
    return job.config.expert_parallel.enabled or any(map(has_experts_interface, model.modules()))


def _may_split_sequences(model: nn.Module, job: JobDescription) -> bool:
    was_split = any(IS_SPLIT in vars(module) for module in model.modules())
    return job.dims.size("sp") > 1 or job.config.dsbackend.ring_size is not None or was_split


TRANSFORMS: list[Transform[Any] | Lazy] = [
    Lazy("parallel.tensor.auto.splitting:AutoTensorParallel", _asks_for_autotp),
    Lazy("parallel.moe.placement:ExpertParallel", _may_have_moe_layers),
    Lazy("parallel.moe.auto:AutoExpertParallel", _may_have_stacked_experts),
    Lazy("parallel.sequence.transform:SequenceParallel", _may_split_sequences),
    # After all that shards a parameter, since it makes the others equal across ranks.
    Lazy("parallel.tensor.replicas:TensorParallelReplicas", lambda model, job: job.dims.size("tp") > 1),
    Lazy("fp8.transform:QuantizedProducts", lambda model, job: job.config.quantization.subchannel.enabled),
    FusedKernels(),
    RepeatedBlocks(),  # Last, so that what is recomputed and compiled includes all other changes to a block.
]


class Planned(NamedTuple):
    transform: Transform[Any]
    plan: object


def plan_transforms(model: nn.Module, job: JobDescription) -> list[Planned]:
    """The plans of the transforms that the job uses. Any of them may refuse, and the model is not changed."""
    full = full_model_of(model)
    listed = (each for each in TRANSFORMS if not isinstance(each, Lazy) or each.may_apply(full, job))
    transforms = (each.load() if isinstance(each, Lazy) else each for each in listed)
    plans = [Planned(transform, transform.plan(full, job)) for transform in transforms]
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
