"""Choosing the modules that get a fused kernel, and giving it to them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError
from dsbackend.fused import feed_forward, language_model, losses, norms, rotary
from dsbackend.fused.candidate import Candidate, why_rejected
from dsbackend.log import logger
from dsbackend.patching.blocks import repeated_blocks
from dsbackend.patching.forwards import can_replace_forward, replace_forward
from dsbackend.patching.probe import Probe
from dsbackend.patching.transform import JobDescription, Transform

KERNELS = (
    "rms_norm",
    "layer_norm",
    "swiglu",
    "geglu",
    "bias_gelu",
    "bias_dropout_add",
    "rotary",
    "cross_entropy",
    "linear_cross_entropy",
)

# Of several candidates for one attribute of a module, the first that is selected and passes its check is used.
_RECOGNISERS = (
    norms.recognise_layer_norm,
    norms.recognise_rms_norm,
    feed_forward.recognise_gated,
    feed_forward.recognise_gelu_chain,
    feed_forward.recognise_dropout_add,
    rotary.recognise_attention,
    language_model.recognise_language_model,
    losses.recognise_loss_module,
    losses.recognise_inline_loss,
    losses.recognise_loss_function,
)


class Rejection(NamedTuple):
    module_name: str
    kernel: str
    reason: str


class FusionPlan(NamedTuple):
    accepted: list[tuple[nn.Module, Candidate]]
    rejected: list[Rejection]


class FusedKernels(Transform[FusionPlan]):
    name = "fused kernels"

    def plan(self, model: nn.Module, job: JobDescription) -> FusionPlan | None:
        selection = job.config.dsbackend.fused_kernels
        # The compiler fuses a block's layers with each other and with FP8's casts, which it cannot do with our kernels.
        compiled = repeated_blocks(model) if selection is True and job.config.dsbackend.compile else []
        return plan_fusion(model, selection, compiled) if selection else None

    def apply(self, model: nn.Module, plan: FusionPlan, mesh: Mesh, optimizer: Optimizer | None) -> dict[str, int]:
        return _fuse(plan, logs=mesh.world.rank == 0)


def apply_fused_kernels(model: nn.Module, selection: bool | Sequence[str] = True) -> dict[str, int]:
    """Put fused kernels into the modules that compute the same function. A second call changes nothing.

    Args:
        model: Any module. No weight is read, so it may be sharded or on the meta device.
        selection: The names of the kernels to use, or True for all.

    Returns:
        How many modules now use each kernel. The log says why a module that looked suitable was left alone.
    """
    return _fuse(plan_fusion(model, selection), logs=True)


def plan_fusion(model: nn.Module, selection: bool | Sequence[str], skipped: Sequence[nn.Module] = ()) -> FusionPlan:
    selected = _selected(selection)
    plan = FusionPlan([], [])
    probe = Probe()
    verdicts: dict[object, str | None] = {}
    for name, module in model.named_modules(memo=set(skipped)) if selected else ():
        taken = set()
        for candidate in filter(None, (recognise(module) for recognise in _RECOGNISERS)):
            if candidate.kernel not in selected or candidate.attribute in taken:
                continue
            if candidate.attribute == "forward" and not can_replace_forward(module, FusedKernels.name):
                plan.rejected.append(Rejection(name, candidate.kernel, "other code has replaced the module's forward"))
                continue
            key = (candidate.kernel, candidate.attribute, *_settings_of(module))
            if key not in verdicts:
                verdicts[key] = why_rejected(candidate, module, probe)
            if reason := verdicts[key]:
                plan.rejected.append(Rejection(name, candidate.kernel, reason))
            else:
                plan.accepted.append((module, candidate))
                taken.add(candidate.attribute)
    return plan


def _fuse(plan: FusionPlan, logs: bool) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for module, candidate in plan.accepted:
        needs_causal_loss = candidate.attribute == "loss_function" or candidate.kernel == "linear_cross_entropy"
        if needs_causal_loss and not losses.has_causal_loss(module):
            continue  # Tensor parallelism has since given the model a loss over its sharded vocabulary.
        if candidate.attribute == "forward":
            replace_forward(module, FusedKernels.name, candidate.function)
        else:
            setattr(module, candidate.attribute, candidate.function)
        counts[candidate.kernel] += 1
    examples = {(each.kernel, each.reason): each.module_name for each in reversed(plan.rejected)}
    for (kernel, reason), name in examples.items() if logs else ():
        logger.info(f"The fused {kernel} is not used in modules such as {name or 'the model'}: {reason}.")
    return {kernel: counts[kernel] for kernel in KERNELS if kernel in counts}


def _settings_of(module: nn.Module) -> Iterator[object]:
    """What decides a check's result, so that the layers of a model share one check."""
    for inner in (module, *module.children()):
        yield type(inner)
        for name, value in vars(inner).items():
            if name != "layer_idx" and (isinstance(value, int | float | str | None) or name == "_loss_function"):
                yield name, repr(value)


def _selected(selection: bool | Sequence[str]) -> Sequence[str]:
    if isinstance(selection, bool):
        return KERNELS if selection else ()
    names = [selection] if isinstance(selection, str) else list(selection)
    if unknown := [name for name in names if name not in KERNELS]:
        raise ConfigError(
            f"dsbackend.fused_kernels names {', '.join(map(repr, unknown))}, but the kernels that can be put into a "
            f"model are {', '.join(KERNELS)}. Choose from these, or set it to true for all."
        )
    return names
