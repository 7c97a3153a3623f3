"""`"layout": "auto"`: the planner's search, over what needs no change to the program or its batches."""

from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from dsbackend.config import Config, load_config
from dsbackend.device.current import select_device
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.engine.agreement import check_same_config
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.log import logger
from dsbackend.observe.units import size_to_string
from dsbackend.parallel.job_layout import JobLayout, choose_layout
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.parallel.tensor.shards import ranks_sharded_over
from dsbackend.plan.footprint import count_states
from dsbackend.plan.hardware import GIB, USABLE_SHARE, load_hardware
from dsbackend.plan.job import Choice, Job, Recomputation
from dsbackend.plan.measure import nominal_hardware
from dsbackend.plan.models import Model
from dsbackend.plan.parts import Parts
from dsbackend.plan.pricing import Estimate
from dsbackend.plan.report import describe
from dsbackend.plan.search import Fixed, Search, fewest_gpus, prefer_full_weights
from dsbackend.sharding.spec import spec_of
from dsbackend.zero.bucket import sharded_slot_of

_LABEL = "the automatic layout"


def with_chosen_layout(model: nn.Module, config: Config, optimizer: Any, mpu: Any) -> Config:
    """The config with the fastest choices that fit for the keys that it leaves open. Every rank calls it.

    The first rank decides for all, because the ranks' free memory and their files may differ.
    """
    if isinstance(model, PipelineModule):
        raise UnsupportedError(
            'dsbackend.layout is "auto", but a pipeline has its layout already, and no rank sees all of its model. '
            "Write its config with `dsbackend plan --pp N`."
        )
    world = Group.world(select_device())
    check_same_config(config, world)
    layout = choose_layout(model, config, mpu, world.device)
    hardware = nominal_hardware(world.device)
    memory_gib = min(control.all_gather_json(world, hardware.memory_gib, _LABEL))
    chosen = None
    with control.fail_together(world, "choose the layout", ConfigError):
        if world.rank == 0:
            named = config.dsbackend.layout_hardware
            hardware = load_hardware(str(named)) if named else hardware.model_copy(update={"memory_gib": memory_gib})
            if budget := config.dsbackend.offload_budget:
                hardware = hardware.model_copy(update={"memory_gib": budget / USABLE_SHARE / GIB})
            chosen = _choose(_search(model, config, optimizer, layout, Job(config.raw, hardware, 1, 0)))
    changes = control.all_gather_json(world, chosen, _LABEL)[0]
    loaded = load_config(_merged(config.raw, changes))
    # These may have come from `mesh_param`, and not from the dict.
    return loaded.model_copy(
        update={key: getattr(config, key) for key in ("data_parallel_size", "sequence_parallel_size")}
    )


def _search(module: nn.Module, config: Config, optimizer: Any, layout: JobLayout, job: Job) -> Search:
    model = Model.of(module)
    dims = layout.mesh.dims
    # A model that is split already, or by code of its own, is planned as this rank has it.
    tensor = 1 if ranks_sharded_over(module) or config.tensor_parallel.autotp_size < 2 else dims.size("tp")
    _, micro_batch, steps = config.batch_sizes(layout.batch_ranks)
    own_optimizer = optimizer if isinstance(optimizer, Optimizer) else None
    recomputes = any(getattr(each, "gradient_checkpointing", False) is True for each in module.modules())
    reads_tokens = any(isinstance(each, nn.Embedding) for each in module.modules())
    job = replace(
        job,
        gpus=layout.mesh.data.size * tensor,
        sequence=config.dsbackend.layout_sequence or (model.usual_sequence if reads_tokens else 1),
        batch=micro_batch * steps * dims.size("dp"),
        recomputes_itself=recomputes and "recompute" not in config.dsbackend.model_fields_set,
        num_states=count_states(own_optimizer) if own_optimizer else None,
    )
    zero = config.zero_optimization
    stage = zero.stage if "stage" in zero.model_fields_set else None
    if stage is None and any(map(sharded_slot_of, module.parameters())):
        stage = 3  # It was built under zero.Init, so the program expects partitioned weights.
    own = Choice.of(config)._replace(weights=zero.offload_param.device)
    has_offload = zero.model_fields_set & {"offload_optimizer", "offload_param"}
    experts = config.expert_parallel
    is_placed = "enabled" in experts.model_fields_set or any(spec_of(each).expert_axis for each in module.parameters())
    recompute = Recomputation.of(config) if "recompute" in config.dsbackend.model_fields_set else None
    fixed = Fixed(
        stage=stage,
        tensor=tensor,
        pipeline=1,
        expert=(experts.autoep_size if experts.enabled else 1) if is_placed else None,
        sequence=dims.size("sp"),
        micro_batch=micro_batch,
        recompute=Recomputation("full") if job.recomputes_itself else recompute,
        offload=(own if stage in (None, 3) else own._replace(weights="none")) if has_offload else None,
    )
    return Search(job, Parts(model, config), fixed, own_optimizer)


def _choose(search: Search) -> dict[str, Any]:
    """The sections of the config that the best layout sets. It logs why."""
    job = search.job
    found = search.best(3)
    subject = (
        f"samples of {job.sequence:,} tokens on {job.hardware.name} with {size_to_string(job.usable_bytes)} usable"
    )
    if not found:
        more = f"It would fit on {gpus} ranks with the same batch. " if (gpus := fewest_gpus(search)) else ""
        raise ConfigError(
            f'dsbackend.layout is "auto", but no layout fits {subject}. {more}If the samples are shorter, set '
            "dsbackend.layout_sequence. Otherwise use a smaller micro-batch, or leave more keys open."
        )
    best, *others = prefer_full_weights(found)
    lines = [f"automatic layout: {_with_figures(best)}", f"  It is the fastest that fits {subject}."]
    lines += [f"  Not chosen: {_with_figures(other)}" for other in others]
    if not job.config.dsbackend.layout_sequence:
        lines.append("  That length is a guess. dsbackend.layout_sequence gives the true one.")
    logger.info("\n".join(lines))
    layout = best.layout
    if job.config.dsbackend.offloads_automatically:  # It will find out by itself how much has to go.
        own = Choice.of(job.config)
        layout = layout._replace(zero=layout.zero._replace(optimizer=own.optimizer, weights=own.weights, ratio=1))
    config = job.config_of(layout)
    sections = {name: config[name] for name in ("zero_optimization", "expert_parallel") if name in config}
    recompute = {key: value for key, value in config["dsbackend"].items() if key.startswith("recompute")}
    return sections | {"dsbackend": recompute}


def _merged(raw: dict[str, Any], sections: dict[str, Any]) -> dict[str, Any]:
    return {**raw, **sections, "dsbackend": {**raw["dsbackend"], **sections["dsbackend"]}}


def _with_figures(estimate: Estimate) -> str:
    figures = f"{estimate.tokens_per_second_per_gpu:,.0f} tokens/s a rank, {estimate.gpu_bytes / GIB:,.2f} GiB"
    return f"{describe(estimate.layout)} (predicted: {figures})"
