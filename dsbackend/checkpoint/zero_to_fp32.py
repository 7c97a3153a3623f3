"""DeepSpeed's `zero_to_fp32` functions and script, for our checkpoints and for DeepSpeed's."""

import argparse
import atexit
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch

from dsbackend.checkpoint import sources
from dsbackend.checkpoint.deepspeed_format.tag_folder import model_name, stage_of
from dsbackend.checkpoint.format import dtypes, pickles, records
from dsbackend.checkpoint.format.contents import COUNTERS, Checkpoint, SavedTensor
from dsbackend.checkpoint.format.paths import PathLike, as_path
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.checkpoint.format.tensors import as_numpy
from dsbackend.checkpoint.huggingface import pretrained
from dsbackend.checkpoint.tool import merging, output
from dsbackend.errors import CheckpointError, DsbackendError


class LazyTensor:
    """A tensor that is read when `contiguous` is called."""

    def __init__(self, name: str, tensor: SavedTensor, precision: str, reader: Reader) -> None:
        self._name = name
        self._array = tensor.best
        self._reader = reader
        self._dtype = merging.output_dtype(tensor, precision)
        self.shape = torch.Size(tensor.shape)
        self.dtype = getattr(torch, self._dtype)

    def contiguous(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        flat = as_numpy(tensor).reshape(-1)
        done = 0
        for values in self._reader.in_order(self._array, repr(self._name)):
            converted = dtypes.cast(values, self._array.dtype, self._dtype, self._name)
            flat[done : done + values.size] = converted.reshape(-1)
            done += values.size
        return tensor


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: PathLike, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """Read a checkpoint's full state dict into host memory.

    Args:
        checkpoint_dir: The directory that was given to `save_checkpoint`.
        tag: The tag to read. None takes the one that `latest` names.
        exclude_frozen_parameters: Whether to leave out the frozen parameters.
        lazy_mode: Whether each value is read only when its `contiguous()` is called.

    Returns:
        The state dict, with floating-point tensors in fp32 and tied ones shared.
    """
    checkpoint = merging.open_for_merging(checkpoint_dir, tag, "float32")
    lazy = _lazy_state_dict(checkpoint, "float32", exclude_frozen_parameters)
    return lazy if lazy_mode else to_torch_tensor(lazy)


def to_torch_tensor(state_dict: dict[str, LazyTensor]) -> dict[str, torch.Tensor]:
    """Read all the tensors of a state dict that was made in `lazy_mode`. Tied ones stay shared."""
    tensors = {tensor: tensor.contiguous() for tensor in dict.fromkeys(state_dict.values())}
    return OrderedDict((name, tensors[tensor]) for name, tensor in state_dict.items())


def load_state_dict_from_zero_checkpoint(
    model: torch.nn.Module, checkpoint_dir: PathLike, tag: str | None = None
) -> torch.nn.Module:
    """Move a model to the CPU and give it the checkpoint's weights.

    Args:
        model: The module that was given to `initialize`, or one like it.
        checkpoint_dir: The directory that was given to `save_checkpoint`.
        tag: The tag to read. None takes the one that `latest` names.

    Returns:
        That model.
    """
    state_dict = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if not state_dict.keys() & model.state_dict().keys():
        raise CheckpointError(
            f"The model has none of the tensors in {checkpoint_dir}, such as {next(iter(state_dict))!r}. "
            "Pass the module that was given to initialize."
        )
    for name, buffer in model.named_buffers():
        if name in state_dict and buffer.layout is not torch.strided:
            state_dict[name] = state_dict[name].to_sparse(layout=buffer.layout)
    model.cpu().load_state_dict(state_dict, strict=False)
    return model


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write pytorch_model.bin or model.safetensors. As in DeepSpeed, existing ones are replaced.

    Args:
        checkpoint_dir: The directory that was given to `save_checkpoint`.
        output_dir: The folder to write into.
        dtype: The dtype of floating-point tensors.
        max_shard_size: The most that one file may hold, in bytes or as text like "5GB".
        safe_serialization: Whether to write safetensors in place of pickles.
        tag: The tag to read. None takes the one that `latest` names.
        exclude_frozen_parameters: Whether to leave out the frozen parameters.
    """
    limit = 1 << 62 if max_shard_size is None else merging.parse_size(max_shard_size)
    precision = dtypes.parse_precision(dtype)
    out = as_path(output_dir).expanduser()
    checkpoint = merging.open_for_merging(checkpoint_dir, tag, precision)
    if safe_serialization:
        contents = pretrained.as_saved(checkpoint, merging.tensors_to_merge(checkpoint, exclude_frozen_parameters))
        merging.write_merged(checkpoint, contents, out, precision, limit, overwrite=True, keeps_users_files=True)
        return
    lazy = _lazy_state_dict(checkpoint, precision, exclude_frozen_parameters)
    # An alias follows its tensor and takes no room, so the two stay in one file and stay shared.
    sizes = {name: prod(t.shape) * t.dtype.itemsize if name in checkpoint.tensors else 0 for name, t in lazy.items()}
    shards = merging.name_shards(sizes, limit, "pytorch_model", ".bin")
    claims = ["pytorch_model-*-of-*.bin", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    with output.staged(out, claims, checkpoint, True, sum(sizes.values())) as folder:
        for file, names in shards.items():
            with (folder / file).open("wb") as stream:
                torch.save(to_torch_tensor({name: lazy[name] for name in names}), stream)
        if len(shards) > 1:
            merging.write_index(folder / claims[-1], shards, sum(sizes.values()))


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Like `convert_zero_checkpoint_to_state_dict`, in fp32.

    Args:
        checkpoint_dir: The directory that was given to `save_checkpoint`.
        output_dir: The folder to write into.
        max_shard_size: The most that one file may hold, in bytes or as text like "5GB".
        safe_serialization: Whether to write safetensors in place of pickles.
        tag: The tag to read. None takes the one that `latest` names.
        exclude_frozen_parameters: Whether to leave out the frozen parameters.
    """
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir, output_dir, torch.float32, max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    )


def get_optim_files(checkpoint_dir: PathLike) -> list[str]:
    """The optimizer shards in a tag's folder. For our format, one temporary file that gives only the stage."""
    path = as_path(checkpoint_dir)
    if sources.is_ours(path):
        stage = sources.read_manifest(path).layout["zero_stage"]
        return [_temporary_file("optim_states.pt", {"optimizer_state_dict": {"zero_stage": stage}})]
    return _files_in(path, "*_optim_states.pt", "ZeRO shards")


def get_model_state_file(checkpoint_dir: PathLike, zero_stage: int) -> str:
    """The file with the client's state at its top level. For our format it is temporary and has no weights."""
    path = as_path(checkpoint_dir)
    if sources.is_ours(path):
        checkpoint = sources.read_manifest(path)
        counters = {key: checkpoint.job.get(key) for key in COUNTERS}
        return _temporary_file("model_states.pt", counters | records.unpack(checkpoint, "client-0", inert=True))
    file = path / model_name(0, 0 if zero_stage == 3 else None)
    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist. Name the folder of one tag, and the stage that wrote it.")
    return str(file)


def get_model_state_files(checkpoint_dir: PathLike) -> list[str]:
    """The model files in a tag's folder. For our format, the one of `get_model_state_file`."""
    if sources.is_ours(as_path(checkpoint_dir)):
        return [get_model_state_file(checkpoint_dir, zero_stage=0)]
    return _files_in(as_path(checkpoint_dir), "*_model_states.pt", "model files")


def parse_optim_states(files: Sequence[str], ds_checkpoint_dir: PathLike) -> tuple[int, int, list[list[torch.Tensor]]]:
    """Read the master weights of a checkpoint in DeepSpeed's format. Ours has no flat groups to return.

    Args:
        files: What `get_optim_files` has returned.
        ds_checkpoint_dir: The folder of that tag.

    Returns:
        The ZeRO stage, the number of ranks, and each rank's flat master of each parameter group.
    """
    if sources.is_ours(as_path(ds_checkpoint_dir)):
        raise CheckpointError(
            f"{ds_checkpoint_dir} is in dsbackend's format, which has no flat groups for parse_optim_states. Call "
            "get_fp32_state_dict_from_zero_checkpoint, or convert it with `dsbackend checkpoint export`."
        )
    saved = (pickles.load(Path(file), file, trust=False, inert=True, mmap=True) for file in files)
    shards = [each["optimizer_state_dict"] for each in saved]
    counts = shards[0]["partition_count"]
    world_size = max(counts) if isinstance(counts, list) else counts
    if world_size != len(files):
        raise CheckpointError(f"{ds_checkpoint_dir} was saved by {world_size} ranks, but {len(files)} files are given.")
    stage = stage_of(shards[0])
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    return stage, world_size, [shard[key] for shard in shards]


def main(args: Sequence[str] | None = None) -> None:
    """Run the `zero_to_fp32.py` script that every save directory has, by default with the command line's arguments."""
    parser = argparse.ArgumentParser(description="Write a checkpoint's weights as one state dict.")
    parser.add_argument("checkpoint_dir", help="the directory that was given to save_checkpoint")
    parser.add_argument("output_dir", help="the folder to write the state dict into")
    parser.add_argument("--dtype", default="float32", help="float32 (the default), float16 or bfloat16")
    parser.add_argument("--max_shard_size", default="5GB", help="the most that one file may hold (default: 5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors, not pickles")
    parser.add_argument("-t", "--tag", help="the tag to read (default: the one named in `latest`)")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave frozen parameters out")
    parser.add_argument("-d", "--debug", action="store_true", help="show a traceback on errors")
    arguments = vars(parser.parse_args(args))
    debug = arguments.pop("debug")
    try:
        convert_zero_checkpoint_to_state_dict(**arguments)
    except DsbackendError as error:
        if debug:
            raise
        parser.exit(1, f"Error: {error}\n")
    print(f"Wrote the weights into {arguments['output_dir']}")


def _lazy_state_dict(checkpoint: Checkpoint, precision: str, exclude_frozen: bool) -> dict[str, LazyTensor]:
    state_dict = OrderedDict()
    reader = Reader()
    for name, tensor in merging.tensors_to_merge(checkpoint, exclude_frozen).items():
        state_dict.update(dict.fromkeys([name, *tensor.aliases], LazyTensor(name, tensor, precision, reader)))
    return state_dict


def _files_in(folder: Path, pattern: str, what: str) -> list[str]:
    if not (files := sorted(map(str, folder.glob(pattern)), key=lambda name: (len(name), name))):
        raise FileNotFoundError(f"{folder} has no {what}. Name the folder of one tag.")
    return files


def _temporary_file(name: str, content: dict[str, Any]) -> str:
    folder = tempfile.mkdtemp(prefix="dsbackend-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    pickles.save(content, Path(folder, name))
    return str(Path(folder, name))
