"""What a planned job needs that its config cannot say, and what the engine would refuse about it."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from dsbackend.config import Config
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.optim.factory import build_optimizer
from dsbackend.optim.rules import is_elementwise, rule_for
from dsbackend.plan.job import Job, Layout
from dsbackend.plan.parallelism import Degrees
from dsbackend.plan.parts import Parts
from dsbackend.sharding.degrees import check_node_size, count_shard_groups
from dsbackend.zero.experts import check_expert_degree
from dsbackend.zero.policy import optimizer_dtypes


def duties_of_program(job: Job, parts: Parts, layout: Layout) -> Iterator[str]:
    degrees = layout.degrees
    if degrees.pipeline > 1:
        kind = "DualPipeVModule" if layout.schedule == "dualpipev" else "PipelineModule"
        maker = "such as dsbackend.pipe.from_causal_lm makes"
        if not (parts.model.is_made_up or has_pipeline_plan(parts)):
            maker = "of its own layers: dsbackend.pipe.from_causal_lm cannot cut this model"
        yield f"The program must pass a {kind} with num_stages={degrees.pipeline}, {maker}."
    elif job.recomputes_itself:
        yield "The program must switch on activation checkpointing, as with the Trainer's gradient_checkpointing."
    if degrees.sequence > 1 and degrees.pipeline == 1:
        yield f"The program must split each sequence over {degrees.sequence} ranks, as with Accelerate's sp_size."
    if degrees.tensor > 1:
        yield f"Each {degrees.tensor} neighbouring ranks must be given the same samples."
        if parts.cuts(degrees.tensor).shards_logits:
            yield "Each of them gets only its part of the logits. The model's own loss is the full one."


def check_has_config(parts: Parts, degrees: Degrees) -> None:
    """Some degrees can be priced, but a config alone would not give them."""
    is_combined = degrees.pipeline > 1 and degrees.tensor * degrees.sequence > 1
    if is_combined and not (parts.model.is_made_up or has_pipeline_plan(parts)):
        raise UnsupportedError(
            "No config gives --pp together with --tp or --sp, because dsbackend.pipe.from_causal_lm cannot cut this "
            "model. The figures hold for a pipeline that is built from the layers in dsbackend.parallel. For the model "
            "as it is, leave --pp out."
        )


def check_replicas(config: Config, degrees: Degrees) -> None:
    if config.data_parallel_size not in (None, degrees.replicas):
        advice = f"With {degrees.gpus} GPUs and these degrees it should be {degrees.replicas}."
        raise config.error("data_parallel_size", config.data_parallel_size, advice)


def has_pipeline_plan(parts: Parts) -> bool:
    try:
        parts.check_pipeline()
    except UnsupportedError:
        return False
    return True


def check_degrees(parts: Parts, degrees: Degrees) -> None:
    """Refuse degrees that do not divide the model."""
    parts.cuts(degrees.tensor)
    if degrees.sequence > 1:
        parts.check_sequence(degrees.sequence)
    if degrees.expert > 1:
        if not parts.experts:
            raise ConfigError(f"--ep is {degrees.expert}, but this model has no experts. Leave --ep out.")
        check_expert_degree(degrees.expert, parts.num_experts, degrees.gpus // degrees.pipeline)


def optimizer_of(config: Config) -> Optimizer | None:
    if config.optimizer is None:
        return None
    param = nn.Parameter(torch.zeros(1, 1))
    return build_optimizer(config.optimizer.type, config.optimizer.params, [param], {param: "weight"})


def check_optimizer_fits(optimizer: Optimizer | None, config: Config, degrees: Degrees) -> None:
    """Refuse an optimizer that no stage and no offload could run."""
    if optimizer is None or rule_for(optimizer):
        return
    name = type(optimizer).__name__
    advice = "Use Adam, AdamW, Lion, Adagrad or SGD"
    if optimizer_dtypes(config).master:
        raise UnsupportedError(f"{name} cannot step 16-bit master weights. {advice}, or keep them in fp32.")
    if (config.expert_parallel.enabled or degrees.expert > 1) and not is_elementwise(optimizer):
        raise UnsupportedError(f"{name} needs whole tensors, which expert_parallel cuts. {advice}, or no --ep.")
    if degrees.tensor > 1 and not is_elementwise(optimizer):
        raise UnsupportedError(f"{name} needs whole tensors, which tensor parallelism cuts. {advice}, or no --tp.")


def can_run(optimizer: Optimizer | None, config: Config, degrees: Degrees) -> bool:
    """Whether the engine takes this stage and offload. An optimizer that the config does not name counts as Adam."""
    zero = config.zero_optimization
    try:
        count_shard_groups(config, degrees.data)
        node_size = check_node_size(config, degrees.data)
    except ConfigError:
        return False
    if optimizer is None or rule_for(optimizer):
        return True
    return zero.offload_optimizer.device != "nvme" and (node_size in (1, degrees.data) or is_elementwise(optimizer))
