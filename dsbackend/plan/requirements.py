"""What a planned job needs that its config cannot say, and what the engine would refuse about it."""

from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from dsbackend.config import Config
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.optim.rules import is_elementwise, rule_for
from dsbackend.parallel.moe.auto import AutoExpertParallel
from dsbackend.parallel.sequence.hugging_face import check_model_config
from dsbackend.patching.transform import JobDescription
from dsbackend.plan.models import Model
from dsbackend.plan.parallelism import Degrees, is_layer
from dsbackend.zero.policy import optimizer_dtypes
from dsbackend.zero.units import find_blocks


def why_no_config(degrees: Degrees) -> str | None:
    """Some degrees are chosen by how the model is built. A config alone would run such a model without them."""
    if degrees.pipeline > 1 and max(degrees.tensor, degrees.sequence) > 1:
        return (
            "No config gives --pp together with tensor or sequence parallelism: a pipeline takes its degrees from the "
            "topology of its PipelineModule. The table holds for one that is built from the layers in "
            "dsbackend.parallel. For the model as it is, plan with only one of --pp, --tp and --sp."
        )
    if min(degrees.tensor, degrees.sequence) > 1:
        return (
            "No config gives tensor and sequence parallelism together. The table holds for a model that is built from "
            "the layers in dsbackend.parallel. For the model as it is, plan with only one of --tp and --sp."
        )
    return None


def duties_of_program(degrees: Degrees, is_checkpointed: bool) -> Iterator[str]:
    if degrees.pipeline > 1:
        yield (
            f"The program must pass a PipelineModule with num_stages={degrees.pipeline}, such as "
            "dsbackend.pipe.from_causal_lm makes."
        )
    elif is_checkpointed:
        yield "The program must switch on activation checkpointing, as with the Trainer's gradient_checkpointing."
    if degrees.sequence > 1:
        yield f"The program must split each sequence over {degrees.sequence} ranks, as with Accelerate's sp_size."


def check_model_fits(model: Model, config: Config, degrees: Degrees) -> None:
    """Refuse a model whose heads, experts or layers cannot be divided by these degrees."""
    if config.expert_parallel.enabled:
        AutoExpertParallel().plan(model.module, JobDescription(config, degrees.dims, torch.device("cpu")))
    if degrees.sequence > 1 and model.config is not None:
        check_model_config(model.config, degrees.sequence)
    if degrees.pipeline > 1 and config.dsbackend.pipeline_schedule == "interleaved":
        num_layers = sum(map(is_layer, find_blocks(model.module)))
        if num_layers < 2 * degrees.pipeline:
            raise ConfigError(
                f"The interleaved schedule needs two layers for each of the {degrees.pipeline} stages, but this model "
                f"has {num_layers}. Use fewer stages or another schedule."
            )


def check_optimizer_fits(optimizer: Optimizer | None, config: Config, degrees: Degrees) -> None:
    """Refuse an optimizer that no stage and no offload could run."""
    if optimizer is None or rule_for(optimizer):
        return
    name = type(optimizer).__name__
    advice = "Use Adam, AdamW, Lion, Adagrad or SGD"
    if optimizer_dtypes(config).master:
        raise UnsupportedError(f"{name} cannot step 16-bit master weights. {advice}, or keep them in fp32.")
    if config.expert_parallel.enabled and not is_elementwise(optimizer):
        raise UnsupportedError(f"{name} needs whole tensors, which expert_parallel cuts. {advice}, or no --ep.")
    if degrees.tensor > 1 and not is_elementwise(optimizer):
        raise UnsupportedError(f"{name} needs whole tensors, which tensor parallelism cuts. {advice}, or no --tp.")


def can_run(optimizer: Optimizer | None, config: Config, degrees: Degrees) -> bool:
    """Whether the engine takes this stage and offload. An optimizer that the config does not name counts as Adam."""
    zero = config.zero_optimization
    node_size = max(zero.zero_hpz_partition_size, 1) if zero.stage == 3 else 1
    if degrees.data % node_size:
        return False
    if optimizer is None or rule_for(optimizer):
        return True
    return zero.offload_optimizer.device != "nvme" and (node_size in (1, degrees.data) or is_elementwise(optimizer))
