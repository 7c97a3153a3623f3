"""`export`: a checkpoint from which the real DeepSpeed resumes."""

import glob
from pathlib import Path

from dsbackend.checkpoint import dtypes, folder, output
from dsbackend.checkpoint.contents import Checkpoint, label
from dsbackend.checkpoint.placement import Layout
from dsbackend.checkpoint.reader import Reader
from dsbackend.checkpoint.sources import PathLike, open_checkpoint
from dsbackend.checkpoint.splitting import tag_of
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
    overwrite: bool = False,
    trust: bool = False,
    progress: bool = False,
) -> Path:
    """Write a save directory for a data-parallel DeepSpeed job of this size and stage. Returns the folder of its tag.

    `sub_group_size` is that job's setting at stage 3, if it is not the saved job's.
    """
    from dsbackend.checkpoint.deepspeed_format.write import DeepSpeedFiles  # It imports torch.

    Layout(world_size, stage)  # It checks the two numbers.
    checkpoint = open_checkpoint(source, tag, trust=trust)
    _check_exportable(checkpoint, stage)
    tag, reader = tag_of(checkpoint), Reader()
    nbytes = sum(array.nbytes for _, array in checkpoint.arrays())
    with (
        output.staged(Path(out), [glob.escape(tag), folder.LATEST], checkpoint, overwrite, nbytes) as directory,
        output.progress_bar("export", nbytes, progress) as bar,
    ):
        (directory / tag).mkdir()
        files = DeepSpeedFiles(checkpoint, directory / tag, world_size, stage, sub_group_size, trust)
        for name, tensor in checkpoint.tensors.items():
            for role, array in tensor.arrays.items():
                if targets := files.targets.get(id(array)):
                    values = reader.read(array, label(name, role)).reshape(-1)
                    for target in targets:
                        part, dtype = values[target.start : target.stop], dtypes.dtype_name(target.blank.dtype, name)
                        target.file.fill(target.blank, target.at, dtypes.cast(part, array.dtype, dtype, name))
                    del values, part  # Before the next is read.
                bar.update(array.nbytes)
        files.finish()
        (directory / folder.LATEST).write_text(tag, encoding="utf-8")
    return Path(out).expanduser() / tag


def _check_exportable(checkpoint: Checkpoint, stage: int) -> None:
    checkpoint.require_optimizer()
    has_experts = any("deepspeed_moe." in name for name in checkpoint.tensors)
    if has_experts or checkpoint.job.get("ranks", {}).get("pipeline", 1) > 1:
        raise CheckpointError(
            f"{checkpoint.path} is from a {'mixture of experts' if has_experts else 'pipeline'}, and export writes "
            "only DeepSpeed's data-parallel layouts. Use merge to carry the weights over."
        )
    for name, tensor in checkpoint.tensors.items():
        if tensor.record:
            raise CheckpointError(f"The optimizer keeps objects of its own for {name!r}, which export cannot write.")
        if any(tensor.arrays[role].shape for role in tensor.whole) and stage:
            raise CheckpointError(
                f"DeepSpeed's ZeRO cannot hold {label(name, min(tensor.whole))}, which is not elementwise. "
                "Export with stage 0."
            )
    if not checkpoint.groups:
        logger.warning(f"{checkpoint.path} has no optimizer state. Load the result with load_module_only=True.")
