"""Choosing the fastest update that is certain to give the optimizer's own result."""

from collections.abc import Iterable

from torch import nn
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend.device.current import is_accelerator
from dsbackend.device.targets import Tier
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.log import logger
from dsbackend.optim.client_update import FullTensorUpdate, ReplicatedUpdate, SliceUpdate
from dsbackend.optim.kernel_rules import AdamRule
from dsbackend.optim.kernel_update import KernelUpdate
from dsbackend.optim.rules import is_elementwise, rule_for
from dsbackend.optim.tensorwise import is_tensorwise
from dsbackend.optim.update import Update
from dsbackend.sharding.dims import DATA
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.policy import OptimizerDtypes, Policy


def choose_update(optimizer: Optimizer, policy: Policy, dtypes: OptimizerDtypes, mesh: Mesh) -> Update:
    """Every rank calls it. The update has no shards yet."""
    rule = rule_for(optimizer)
    if dtypes.quantizes_state and not isinstance(rule, AdamRule):
        raise UnsupportedError(
            f'dsbackend.optimizer_state "8bit" needs Adam or AdamW without amsgrad, and not '
            f"{type(optimizer).__name__}. Remove the key, or change the optimizer."
        )
    if rule:
        return KernelUpdate(optimizer, rule, dtypes, in_background=policy.overlaps_host_update)
    check_without_kernel(optimizer, policy, dtypes)
    if is_elementwise(optimizer):
        return SliceUpdate(optimizer)
    check_full_tensors(optimizer, (param for group in optimizer.param_groups for param in group["params"]))
    if policy.stage == 0 or mesh.data.size == 1:
        return SliceUpdate(optimizer)
    if not control.all_reduce_flags(mesh.data, not is_tensorwise(optimizer, mesh.device), 1, "`initialize`"):
        return FullTensorUpdate(optimizer)
    if mesh.world.rank == 0:
        logger.warning(
            f"{type(optimizer).__name__} may combine the values of different parameters, so every rank steps all of "
            "them and holds all of its state. If it treats each tensor by itself, set `optimizer.is_tensorwise = True` "
            "before `initialize` to shard that state."
        )
    return ReplicatedUpdate(optimizer)


def check_overlap(model: nn.Module, policy: Policy, mesh: Mesh) -> None:
    """Refuse an overlap that this job cannot have, for reasons that its config does not show. Every rank calls it."""
    if not policy.overlaps_host_update:
        if policy.overlaps_param_gather and policy.stage == 0:
            raise ConfigError("dsbackend.overlap_param_gather needs ZeRO stage 1 or 2. Stage 0 gathers no weights.")
        return
    if not is_accelerator(mesh.device):
        raise UnsupportedError(
            "dsbackend.overlap_host_update needs a GPU, because on CPU ranks the host runs the forward too. Remove the "
            "key. At stages 1 and 2, overlap_param_gather still overlaps the all-gathers."
        )
    # Ranks that run different layers would start the all-gathers on different sides of an MoE layer's all-to-all.
    is_spread = any(spec_of(param).zero_axis != DATA for param in model.parameters())
    if policy.stage in (1, 2) and control.all_reduce_flags(mesh.world, is_spread, 1, "`initialize`"):
        raise UnsupportedError(
            f"At stage {policy.stage}, dsbackend.overlap_host_update does not work with experts that are spread over "
            "the ranks. Use overlap_param_gather instead, or stage 3."
        )


def check_without_kernel(optimizer: Optimizer, policy: Policy, dtypes: OptimizerDtypes) -> None:
    """Refuse the settings that work only with our kernels."""
    name = type(optimizer).__name__
    if dtypes.master:
        raise UnsupportedError(f"16-bit master weights need Adam, AdamW, Lion, Adagrad or SGD, and not {name}.")
    if policy.overlaps_host_update:
        raise UnsupportedError(
            f"dsbackend.overlap_host_update needs Adam, AdamW, Lion, Adagrad or SGD, and not {name}. Remove the key, "
            "or change the optimizer."
        )
    if policy.state_target.tier is Tier.DISK and policy.offloaded_share:
        raise UnsupportedError(
            f'{name} keeps its own state, which cannot be offloaded to nvme. Offload it to "cpu", or use Adam, AdamW, '
            "Lion, Adagrad or SGD."
        )


def check_full_tensors(optimizer: Optimizer, params: Iterable[Parameter]) -> None:
    if any(param.requires_grad and spec_of(param).shards for param in params):
        raise UnsupportedError(
            f"{type(optimizer).__name__} may need full tensors, which tensor parallelism cuts, as expert_parallel "
            "does. Use Adam, for example."
        )
