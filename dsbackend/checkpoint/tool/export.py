"""`export`: a checkpoint from which the real DeepSpeed resumes."""

from pathlib import Path

from dsbackend.checkpoint.deepspeed_format.hints import ParameterGroups
from dsbackend.checkpoint.format import dtypes, folder
from dsbackend.checkpoint.format.contents import TRAINED, Checkpoint, is_unnamed, label
from dsbackend.checkpoint.format.paths import PathLike, as_path
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.checkpoint.tool import client_files, output
from dsbackend.checkpoint.tool.placement import Layout
from dsbackend.errors import CheckpointError
from dsbackend.log import logger


def export_deepspeed(
    source: PathLike,
    out: PathLike,
    world_size: int,
    stage: int,
    *,
    tag: str | None = None,
    sub_group_size: int | None = None,
    groups: ParameterGroups | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool = False,
) -> Path:
    """Write a save directory from which a data-parallel DeepSpeed job resumes.

    Args:
        source: A save directory, the folder of one tag, or a model's weights.
        out: The save directory to write.
        world_size: The job's number of ranks.
        stage: Its ZeRO stage.
        tag: The tag to read. None takes the one that `latest` names.
        sub_group_size: Its setting of that name at stage 3, if it is not the saved job's.
        groups: The names of its parameters, group by group, for a source that does not record them.
        overwrite: Whether to replace what `out` already holds under the same names.
        trust: Whether pickles in the source may run code.
        progress: Whether to show a progress bar.

    Returns:
        The folder of the new tag.
    """
    from dsbackend.checkpoint.deepspeed_format.write import DeepSpeedFiles  # It imports torch.

    Layout(world_size, stage)  # It checks the two numbers.
    checkpoint = open_checkpoint(source, tag, trust=trust, groups=groups)
    _check_exportable(checkpoint, stage)
    if not checkpoint.groups:
        groups, stage = _lay_out_weights(checkpoint, groups, stage)
    elif groups is not None and not is_unnamed(checkpoint):
        raise CheckpointError(f"{checkpoint.path} records its parameter groups. Leave --groups out.")
    reader = Reader()
    nbytes = sum(array.nbytes for _, array in checkpoint.arrays())
    with (
        client_files.converted(
            as_path(source), checkpoint, as_path(out), world_size, overwrite, to_deepspeed=True
        ) as path,
        output.progress_bar("export", nbytes, progress) as bar,
    ):
        files = DeepSpeedFiles(checkpoint, groups or [], path, world_size, stage, sub_group_size, trust)
        for name, tensor in checkpoint.tensors.items():
            for role, array in tensor.arrays.items():
                if targets := files.targets.get(id(array)):
                    values = reader.read(array, label(name, role)).reshape(-1)
                    for target in targets:
                        part = values[target.start : target.stop]
                        dtype = dtypes.dtype_name(target.placeholder.dtype, name)
                        target.file.fill(target.placeholder, target.at, dtypes.cast(part, array.dtype, dtype, name))
                    del values, part  # Before the next is read.
                bar.update(array.nbytes)
        files.finish()
        (path.parent / folder.LATEST).write_text(path.name, encoding="utf-8")
    return as_path(out).expanduser() / path.name


def _lay_out_weights(checkpoint: Checkpoint, named: ParameterGroups | None, stage: int) -> tuple[ParameterGroups, int]:
    """The groups and the stage in which to write weights that come without an optimizer."""
    from dsbackend.checkpoint.deepspeed_format.parameter_order import find_groups  # It imports torch.

    groups = find_groups(checkpoint, named)
    if groups is None and stage == 3:
        raise CheckpointError(
            f"At stage 3 DeepSpeed reads weights by their position, and {checkpoint.path} does not record the order of "
            "the model's parameters. Give their names with --groups, in the order of the job's optimizer."
        )
    logger.warning(f"{checkpoint.path} has no optimizer state. Load the result with load_module_only=True.")
    if groups is None:  # Below stage 3 the model file is enough for that, and DeepSpeed reads it by name.
        return [[name for name, tensor in checkpoint.tensors.items() if tensor.kind == TRAINED]], 0
    return groups, stage


def _check_exportable(checkpoint: Checkpoint, stage: int) -> None:
    checkpoint.require_optimizer()
    has_experts = any("deepspeed_moe." in name for name in checkpoint.tensors)
    if has_experts or checkpoint.job.get("ranks", {}).get("pipeline", 1) > 1:
        raise CheckpointError(
            f"{checkpoint.path} is from a {'mixture of experts' if has_experts else 'pipeline'}, and export writes "
            "only DeepSpeed's data-parallel layouts. Use merge to carry the weights over."
        )
    if checkpoint.has_optimizer_record:
        raise CheckpointError(
            f"The optimizer in {checkpoint.path} wraps others or has state of its own, which export cannot write. Use "
            "merge to carry the weights over."
        )
    if "accumulation" in checkpoint.job:
        logger.warning(
            f"{checkpoint.path} was saved within an accumulation window. DeepSpeed's files cannot hold its gradients, "
            "so the job starts that window again."
        )
    for name, tensor in checkpoint.tensors.items():
        if tensor.record:
            raise CheckpointError(f"The optimizer keeps objects of its own for {name!r}, which export cannot write.")
        if any(tensor.arrays[role].shape for role in tensor.unsharded) and stage:
            raise CheckpointError(
                f"DeepSpeed's ZeRO cannot hold {label(name, min(tensor.unsharded))}, which is not elementwise. "
                "Export with stage 0."
            )
