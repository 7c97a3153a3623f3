"""Which parameters an optimizer has in which group, and noticing when user code changes that."""

from collections.abc import Container, Sequence
from operator import attrgetter, is_

from torch.nn import Parameter
from torch.optim import LBFGS, Optimizer, SparseAdam

from dsbackend._torch_private import without_subclass_dispatch
from dsbackend.errors import UnsupportedError
from dsbackend.optim.kernel_rules import ParamGroup

_requires_grad = attrgetter("requires_grad")


def group_of_each_parameter(optimizer: Optimizer) -> dict[Parameter, int]:
    """The parameters to train, each with the index of its group. Frozen ones join when they are unfrozen."""
    if isinstance(optimizer, LBFGS | SparseAdam):
        raise UnsupportedError(f"{type(optimizer).__name__} cannot step shards of dense, averaged gradients.")
    if getattr(optimizer, "ds_zero3_enabled", False):
        raise UnsupportedError(
            "BAdam rebuilds the internals of DeepSpeed's stage 3 optimizer, which dsbackend does not have. To save "
            "memory, use offload_optimizer or LoRA. To keep BAdam, run the job on DeepSpeed."
        )
    groups = enumerate(optimizer.param_groups)
    return {param: index for index, group in groups for param in group["params"] if param.requires_grad}


class Members:
    """The groups' parameters at one moment."""

    def __init__(self, groups: Sequence[ParamGroup], trained: Container[Parameter]) -> None:
        self._lists = [list(group["params"]) for group in groups]
        self.group_of = {param: index for index, params in enumerate(self._lists) for param in params}
        self.untrained = [param for param in self.group_of if param not in trained]

    def are_current(self, groups: Sequence[ParamGroup]) -> bool:
        """Whether no parameter has joined, left, moved or been unfrozen. It runs in every forward."""
        if len(groups) != len(self._lists):
            return False
        for group, params in zip(groups, self._lists, strict=True):
            if len(group["params"]) != len(params) or not all(map(is_, group["params"], params)):
                return False
        with without_subclass_dispatch():
            return not any(map(_requires_grad, self.untrained))
