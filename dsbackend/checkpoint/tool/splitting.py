"""`split` and `import`: any checkpoint, written anew in our format with one file per rank."""

from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from dsbackend.checkpoint.deepspeed_format.hints import ParameterGroups
from dsbackend.checkpoint.format import boxes, folder, latest, manifest
from dsbackend.checkpoint.format.contents import Array, Checkpoint, Record, label
from dsbackend.checkpoint.format.paths import PathLike, as_path
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.checkpoint.format.shards import ShardWriter, WriteItem, write_items
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.checkpoint.tool import client_files, output
from dsbackend.checkpoint.tool.placement import FileAssignment, Layout
from dsbackend.errors import CheckpointError


def split(
    source: PathLike,
    out: PathLike,
    world_size: int,
    stage: int | None = None,
    *,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    tag: str | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool = False,
) -> Path:
    """Write a save directory whose files divide the state as the given job would.

    Args:
        source: A save directory, the folder of one tag, or a model's weights.
        out: The save directory to write.
        world_size: The job's number of ranks.
        stage: Its ZeRO stage. None takes the source's, or 3 for plain weights.
        tp: Its degree of tensor parallelism.
        pp: Its number of pipeline stages.
        ep: Its degree of expert parallelism.
        tag: The tag to read. None takes the one that `latest` names.
        overwrite: Whether to replace what `out` already holds under the same names.
        trust: Whether pickles in the source may run code.
        progress: Whether to show a progress bar.

    Returns:
        The folder of the new tag.
    """
    layout = Layout(world_size, 3 if stage is None else stage, tp, pp, ep)
    checkpoint = open_checkpoint(source, tag, trust=trust)
    checkpoint.require_optimizer()
    if stage is None:
        layout = replace(layout, zero_stage=checkpoint.layout.get("zero_stage", 3))
    return _rewrite(as_path(source), checkpoint, as_path(out), layout, overwrite, progress)


def import_deepspeed(
    source: PathLike,
    out: PathLike,
    *,
    tag: str | None = None,
    groups: ParameterGroups | None = None,
    without_optimizer: bool = False,
    overwrite: bool = False,
    trust: bool = False,
    progress: bool = False,
) -> Path:
    """Write a checkpoint of DeepSpeed's as a save directory in our format.

    Args:
        source: DeepSpeed's save directory, or the folder of one tag.
        out: The save directory to write.
        tag: The tag to read. None takes the one that `latest` names.
        groups: The names of the optimizer's parameters, group by group, for a stage 0 checkpoint where they cannot be
            told apart.
        without_optimizer: Whether to leave the optimizer's state out.
        overwrite: Whether to replace what `out` already holds under the same names.
        trust: Whether pickles in the source may run code.
        progress: Whether to show a progress bar.

    Returns:
        The folder of the new tag.
    """
    checkpoint = open_checkpoint(source, tag, trust=trust, groups=groups)
    if not checkpoint.format.startswith("deepspeed"):
        raise CheckpointError(f"{checkpoint.path} is in the {checkpoint.format} format, not DeepSpeed's. Use split.")
    if without_optimizer:
        checkpoint.drop_optimizer()
    checkpoint.require_optimizer()
    layout = Layout(checkpoint.layout["world_size"], checkpoint.layout["zero_stage"])
    return _rewrite(as_path(source), checkpoint, as_path(out), layout, overwrite, progress)


def _rewrite(path: Path, source: Checkpoint, out: Path, layout: Layout, overwrite: bool, progress: bool) -> Path:
    save_id = folder.new_save_id()
    assignment = FileAssignment(source, layout)
    items: dict[int, dict[WriteItem, str]] = defaultdict(dict)
    plan: dict[tuple[str, str], list[tuple[int, WriteItem]]] = defaultdict(list)
    for name, tensor in source.tensors.items():
        for role, array in tensor.arrays.items():
            for rank, box in assignment.place(name, role):
                for item in write_items(name, role, box, array.dtype):
                    items[rank][item] = array.dtype
                    plan[name, role].append((rank, item))

    reader = Reader()
    nbytes = sum(array.nbytes for _, array in source.arrays())
    records = {
        name: (reader.read(data, name).tobytes(), reader.read(pickled, name).tobytes() if pickled else None)
        for name, (data, pickled) in source.records.items()
    }
    with (
        client_files.converted(path, source, out, layout.world_size, overwrite) as tag,
        output.progress_bar("write", nbytes, progress) as bar,
    ):
        writers = {}
        stored: dict[str, Record] = {}
        for rank in range(layout.world_size):
            shard = folder.shard_path(tag, rank, save_id)
            writers[rank] = ShardWriter(shard, save_id, items[rank], {} if rank else records)
            stored |= writers[rank].begin(partial(_append, shard))
        result = replace(source, format=manifest.FORMAT, save_id=save_id, layout=asdict(layout), tensors={})
        result.records = stored
        for name, tensor in source.tensors.items():
            arrays = {}
            for role, array in tensor.arrays.items():
                arrays[role] = _copy(array, label(name, role), reader, [(writers[r], s) for r, s in plan[name, role]])
                bar.update(array.nbytes)
            result.tensors[name] = replace(tensor, arrays=arrays)
        (tag / manifest.NAME).write_bytes(manifest.dumps(result))
        latest.publish(tag.parent, tag.name)
    return out.expanduser() / tag.name


def _copy(array: Array, what: str, reader: Reader, targets: list[tuple[ShardWriter, WriteItem]]) -> Array:
    values = reader.read(array, what)
    return Array(
        array.dtype, array.shape, [writer.write(item, boxes.view(values, item.box)) for writer, item in targets]
    )


def _append(path: Path, data: memoryview) -> None:
    with path.open("ab") as stream:  # There may be more ranks than a process can have open files.
        stream.write(data)
