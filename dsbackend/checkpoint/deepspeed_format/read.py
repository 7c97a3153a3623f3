"""Opening a tag folder that DeepSpeed wrote as a `Checkpoint`.

Each tensor-parallel rank's files are read as a complete model with local shapes, and these are then joined.
"""

from collections import ChainMap, defaultdict
from pathlib import Path

from dsbackend.checkpoint.deepspeed_format import (
    experts,
    masters,
    mixed_saves,
    pipeline,
    tensor_parallel,
    universal,
    unsharded,
    zero,
)
from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.checkpoint.deepspeed_format.hints import Hints
from dsbackend.checkpoint.deepspeed_format.model import Weights
from dsbackend.checkpoint.deepspeed_format.tag_folder import TagFolder, stage_of
from dsbackend.checkpoint.format import manifest, records, values
from dsbackend.checkpoint.format.contents import (
    BUFFER,
    COUNTERS,
    LOSS_SCALER_DEFAULTS,
    TRAINED,
    Checkpoint,
    Record,
    SavedGroup,
)
from dsbackend.errors import CheckpointError
from dsbackend.sharding.dims import ParallelDims
from dsbackend.sharding.layout import Box

# Whatever else is in a model file is the client's state.
_OWN_KEYS = {
    "module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
    "shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names",
    "csr_tensor_module_names", "skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size",
    "checkpoint_parallel_dimensions", "ds_config", "ds_version", "universal_checkpoint_info", "num_experts",
    "ds_autoep_layers",
}  # fmt: skip


def open_deepspeed(path: Path, trust: bool, hints: Hints) -> Checkpoint:
    try:
        return _open(TagFolder(path, trust), hints)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise CheckpointError(
            f"The files in {path} do not fit together as a checkpoint of DeepSpeed's ({type(error).__name__}: {error})."
            " One of them may come from another save."
        ) from error


def _open(folder: TagFolder, hints: Hints) -> Checkpoint:
    if (folder.path / "offloaded_tensors").is_dir() or folder.first.get("ds_autoep_layers"):
        feature = "AutoEP" if folder.first.get("ds_autoep_layers") else "NVMe optimizer offload"
        raise CheckpointError(
            f"{folder.path} was saved with {feature}, whose files dsbackend cannot read. Load it in DeepSpeed and "
            "call save_16bit_model to carry the weights over."
        )
    is_universal = (folder.path / universal.OPTIMIZER_FILE).is_file()
    if is_universal:
        parts = [_read_universal(folder)]
    elif folder.tensor_degree == 1:
        parts = [_read_model(folder, 0, hints)]
    else:
        parts = _read_tensor_parallel(folder, hints)
    checkpoint = parts[0] if len(parts) == 1 else manifest.combine(parts)
    checkpoint.format = "deepspeed-universal" if is_universal else "deepspeed"
    _add_job(checkpoint, folder, is_universal)
    return checkpoint


def _read_tensor_parallel(folder: TagFolder, hints: Hints) -> list[Checkpoint]:
    info = folder.first.get("universal_checkpoint_info") or {}
    if len(info) > 1:  # The version is always there.
        parts = [_read_model(folder, rank, hints) for rank in range(folder.tensor_degree)]
        tensor_parallel.to_full_tensors(parts, info)
        return parts
    if hints.tensor_degree != folder.tensor_degree:
        raise CheckpointError(
            f"{folder.path} is tensor-parallel, but does not record how its slices join. A job with the same "
            "tensor-parallel degree can load it and save it anew."
        )
    return [_read_own_slices(folder, hints)]


def _read_own_slices(folder: TagFolder, hints: Hints) -> Checkpoint:
    """The files do not say how they join, but the job that loads them knows where its own shards lie."""
    suffix = f".tensor_rank_{hints.tensor_rank}_of_{hints.tensor_degree}"  # On shards that the job cannot place.
    groups = hints.groups and [[name.removesuffix(suffix) for name in group] for group in hints.groups]
    part = _read_model(folder, hints.tensor_rank, Hints(groups, tied_layers=hints.tied_layers))
    names = {name: name + suffix if name + suffix in hints.names else name for name in part.tensors}
    part.tensors = {names[name]: tensor for name, tensor in part.tensors.items()}
    for group in part.groups:
        group.params = [names[name] for name in group.params]
    for name, cut in hints.tp_shards.items():
        if name in part.tensors and part.tensors[name].shape == cut.local_shape:
            moves = [(local, full.offsets) for local, full in cut.locate(Box.full(cut.local_shape))]
            tensor_parallel.move_tensor(part, name, cut.full_shape, moves)
    return part


def _read_model(folder: TagFolder, tensor_rank: int, hints: Hints) -> Checkpoint:
    model_ranks = range(tensor_rank, folder.model_degree, folder.tensor_degree)
    models = [folder.models(rank)[0] for rank in model_ranks]
    weights = _read_weights(folder, tensor_rank, models)
    part = Checkpoint(folder.path, "deepspeed")
    tied = pipeline.TiedModules(weights, hints.tied_layers)
    if folder.is_zero:
        for rank, model in zip(model_ranks, models, strict=True):
            part.groups += _read_zero(folder, rank, model, weights, tied)
        if folder.is_pipeline:
            tied.name_by_index()
    elif folder.is_stage3:
        raise CheckpointError(f"{folder.path} was saved at stage 3 without an optimizer, so it has no weights.")
    else:
        if folder.is_pipeline:
            tied.name_by_index()
        try:
            part.groups = _read_unsharded(folder, tensor_rank, models, weights, hints)
        except masters.UnnamedStateError as error:
            if hints.needs_masters and isinstance(error, masters.UnnamedMasterError):
                raise CheckpointError(
                    f"DeepSpeed stores no names with the masters at stage 0, and in {folder.path} {error}. Name the "
                    "optimizer's parameters with `dsbackend checkpoint merge --groups`, or take the 16-bit weights "
                    "with --dtype bf16 or fp16."
                ) from error
            part.unusable_optimizer = (
                f"DeepSpeed stores no names with the optimizer's state at stage 0, and the state in {folder.path} "
                f"cannot be matched to parameters: {error}. Name them with `import --groups`, or leave the state out "
                "with `import --without-optimizer` or load_optimizer_states=False."
            )
        if not any(group.params for group in part.groups):
            for tensor in weights.tensors.values():
                tensor.kind = BUFFER if tensor.kind == BUFFER else TRAINED
    part.tensors = weights.tensors
    part.groups = manifest.combine_groups(part.groups)
    part.records["job-0"] = _job_record(folder, weights)
    if weights.recorded_buffers:
        part.job["recorded_buffers"] = list(weights.recorded_buffers)
    return part


def _read_weights(folder: TagFolder, tensor_rank: int, models: list[Archive]) -> Weights:
    if folder.is_pipeline:
        return pipeline.read_layers(folder, tensor_rank, models)
    weights = Weights()
    weights.add(models[0], models[0]["module"], models[0].get("buffer_names") or ())
    if folder.is_stage3:
        zero.stage3_tensors(folder.models(tensor_rank), weights)
    if models[0].get("num_experts"):
        experts.add_experts(folder, models[0], tensor_rank, weights)
    return weights


def _read_zero(
    folder: TagFolder, model_rank: int, model: Archive, weights: Weights, tied: pipeline.TiedModules
) -> list[SavedGroup]:
    shapes = zero.parameter_shapes(model, weights)
    shards = folder.shards(model_rank)
    if (stage_of(shards[0][zero.STATE]) == 3) != folder.is_stage3:
        raise CheckpointError(f"{model.path} and {shards[0].path} are from two saves, at different stages.")
    if folder.is_stage3:
        groups = zero.read_stage3(shapes, shards, weights.tensors)
        mixed_saves.check_stage3(model, shards[0], groups, weights)
        return groups
    zero.add_ties(model, weights)
    placeholders = tied.placeholders(shapes) if folder.is_pipeline else {}
    if not folder.is_pipeline and not model.get("num_experts"):
        zero.add_unlisted(shapes, weights)
    tensors = ChainMap(placeholders, weights.tensors)
    counts = shards[0][zero.STATE]["partition_count"]
    groups = []
    for index, group in enumerate(shapes):
        num_replicas = counts[index] if isinstance(counts, list) else counts
        for names, holders in experts.expert_shards(group, shards, num_replicas, model.get("ds_config")):
            groups.append(zero.read_flat_group(index, names, holders, tensors))
    mixed_saves.check_masters(model, shards[0], groups, weights)
    renamed = tied.adopt(placeholders)
    for saved in groups:
        saved.params = [renamed.get(name, name) for name in saved.params]
    return groups


def _read_unsharded(
    folder: TagFolder, tensor_rank: int, models: list[Archive], weights: Weights, hints: Hints
) -> list[SavedGroup]:
    if files := folder.numbered(rf"expp_rank_(\d+)_mp_rank_{tensor_rank:02d}_optim_states\.pt"):
        groups = []
        for (rank,), file in files:
            if folder.open(file)["optimizer"] is not None:
                held = experts.experts_of_rank(weights, rank, len(files))
                groups += unsharded.read_optimizer([folder.open(file)], held, None)
        return groups
    if models[0].get("optimizer") is None:
        return []
    if folder.is_pipeline and not hints.tied_layers and pipeline.has_tied_layers(weights):
        raise masters.UnnamedStateError("the pipeline has tied layers, whose keys only a job that loads it knows")
    return unsharded.read_optimizer(models, weights, None if folder.is_pipeline else hints.groups)


def _read_universal(folder: TagFolder) -> Checkpoint:
    model_ranks = range(0, folder.model_degree, folder.tensor_degree)
    weights = Weights()
    if not folder.is_pipeline:
        weights.add(folder.first, folder.first["module"], folder.first.get("buffer_names") or ())
    shapes: dict[int, zero.Shapes] = defaultdict(dict)
    for rank in model_ranks:
        for index, group in enumerate(zero.parameter_shapes(folder.model(rank), weights)):
            shapes[index] |= group
    if folder.is_stage3:
        zero.stage3_tensors(folder.models(0), weights)
    groups = universal.read_parameters(folder, weights, list(shapes.values()))
    job_record = _job_record(folder, weights)
    return Checkpoint(folder.path, "deepspeed", tensors=weights.tensors, groups=groups, records={"job-0": job_record})


def _job_record(folder: TagFolder, weights: Weights) -> Record:
    state = {"lr_scheduler": folder.first.get("lr_scheduler"), "extra_state": weights.extra_state}
    if weights.recorded_buffers:
        state["buffers"] = weights.recorded_buffers
    return records.in_memory(state, "the scheduler's state")


def _add_job(checkpoint: Checkpoint, folder: TagFolder, is_universal: bool) -> None:
    first = folder.first
    if is_universal:
        optimizer = folder.open(universal.OPTIMIZER_FILE).content
    else:
        optimizer = folder.shards(0)[0][zero.STATE] if folder.is_zero else first.get("optimizer") or {}
    checkpoint.layout = {
        "world_size": folder.data_degree * folder.model_degree,
        "zero_stage": stage_of(optimizer) if folder.is_zero else 0,
        "tensor": folder.tensor_degree,
        "pipeline": folder.model_degree // folder.tensor_degree,
    }
    config = values.plain({"config": first.get("ds_config")}).get("config") or {}
    checkpoint.job |= values.plain({key: first.get(key) for key in COUNTERS})
    checkpoint.job |= {"ranks": checkpoint.layout, "config": config}
    scaler = getattr(optimizer.get("loss_scaler"), "state", optimizer)
    if optimizer.get("dynamic_loss_scale"):
        checkpoint.job["loss_scaler"] = values.plain(
            {key: scaler[key] for key in LOSS_SCALER_DEFAULTS if key in scaler}
        )

    dims = ParallelDims.of(checkpoint.layout["world_size"], pp=checkpoint.layout["pipeline"], tp=folder.tensor_degree)
    for model_rank in range(1 if is_universal else folder.model_degree):
        stage_index, tensor_rank = divmod(model_rank, folder.tensor_degree)
        for data_rank, model in enumerate(folder.models(model_rank)):
            rank = dims.rank_at(pp=stage_index, dp_shard=data_rank, tp=tensor_rank)
            client_state = {key: value for key, value in model.content.items() if key not in _OWN_KEYS}
            checkpoint.records[f"client-{rank}"] = records.in_memory(client_state, "the client's state")
