"""The one file of `save_16bit_model`. Rank 0 writes each tensor as it is gathered, so it never holds the model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from dsbackend.checkpoint.deepspeed_format.archive import ArchiveWriter
from dsbackend.checkpoint.format import dtypes, storage
from dsbackend.checkpoint.format.paths import PathLike, as_path
from dsbackend.checkpoint.format.shards import SafetensorsWriter
from dsbackend.checkpoint.format.tensors import as_numpy, fits_in_shards
from dsbackend.checkpoint.job.consolidation import LocalState
from dsbackend.checkpoint.job.saving import check_save_dir
from dsbackend.checkpoint.job.state import TrainState, run_locally
from dsbackend.errors import CheckpointError
from dsbackend.zero.full_tensors import FullTensor, full_tensors, list_full_tensors
from dsbackend.zero.weight_formats import is_wrapper_subclass

_CALL = "save_16bit_model"

# Takes one tensor and all of its names.
Add = Callable[[list[str], Tensor], None]


def save_weights(state: TrainState, save_dir: PathLike, filename: str, exclude_frozen: bool) -> None:
    """Write the model's full state dict, as safetensors if the file's name says so. Every rank calls it."""
    call = state.begin_call(_CALL)
    check_save_dir(call, save_dir)  # The all-gather would give a lone caller a less helpful error.
    local = LocalState(state.module, exclude_frozen)
    listed = list_full_tensors(local.names, state.mesh, _CALL)
    with ExitStack() as stack:

        def begin() -> Add | None:
            return None if call.rank else stack.enter_context(_file(as_path(save_dir) / filename, local, listed))

        add = run_locally(call.run, begin)
        for names, values in full_tensors(local.names, state.mesh, _CALL):
            if add:
                add(names, values)
        call.run(stack.close)


@contextmanager
def _file(path: Path, local: LocalState, listed: list[FullTensor]) -> Iterator[Add]:
    """An error in writing is raised only at the end of the block, because the other ranks go on gathering."""
    failures: list[Exception] = []
    by_name = {tensor.names[0]: tensor for tensor in listed}

    def add(names: list[str], values: Tensor) -> None:
        try:
            if not failures:
                write(names, _as_listed(values, by_name[names[0]]))
        except Exception as error:
            failures.append(error)

    storage.make_folder(path.parent)
    with storage.replacing(path) as temporary, _writer(path, temporary, local, listed) as write:
        yield add
        if failures:
            raise failures[0]


def _as_listed(values: Tensor, listed: FullTensor) -> Tensor:
    """The file's layout is fixed by now, so other values would overwrite their neighbours."""
    if (tuple(values.shape), values.dtype) != (listed.shape, listed.dtype):
        raise CheckpointError(
            f"{listed.names[0]!r} is {listed.dtype} {list(listed.shape)}, but its values are {values.dtype} "
            f"{list(values.shape)}. Do not change a parameter's shape or dtype while it is gathered."
        )
    return values.cpu()


def _writer(path: Path, temporary: Path, local: LocalState, listed: list[FullTensor]) -> AbstractContextManager[Add]:
    odd = [name for name, value in local.state.items() if isinstance(value, Tensor) and not _is_dense(value)]
    if path.suffix == ".safetensors":
        if odd:
            raise CheckpointError(f"safetensors cannot hold {odd[0]!r}. Give the file a name that ends in .bin.")
        return _as_safetensors(temporary, listed)
    has_extra_state = not all(isinstance(value, Tensor) for value in local.state.values())
    if odd or has_extra_state or not all(dtypes.is_storable(tensor.dtype) for tensor in listed):
        return _all_at_once(temporary, local)
    return _as_archive(temporary, local, listed)


def _is_dense(tensor: Tensor) -> bool:
    return fits_in_shards(tensor) and not is_wrapper_subclass(tensor)


@contextmanager
def _as_safetensors(path: Path, listed: list[FullTensor]) -> Iterator[Add]:
    def add(names: list[str], values: Tensor) -> None:
        for name in names:  # The format has no ties, so each further name gets a copy.
            writer.write(name, dtypes.bytes_of(as_numpy(values)))

    entries = {name: (dtypes.dtype_name(each.dtype, name), each.shape) for each in listed for name in each.names}
    with closing(SafetensorsWriter(path, entries, {"format": "pt"})) as writer:
        yield add


@contextmanager
def _as_archive(path: Path, local: LocalState, listed: list[FullTensor]) -> Iterator[Add]:
    archive = ArchiveWriter(path)
    placeholders: dict[str, Tensor] = {}
    for each in listed:
        placeholder = archive.tensor(each.shape, dtypes.dtype_name(each.dtype, each.names[0]))
        placeholders |= dict.fromkeys(each.names, placeholder)
    archive.save(local.filled_with(placeholders))
    yield lambda names, values: archive.fill(placeholders[names[0]], 0, as_numpy(values))
    archive.finish()


@contextmanager
def _all_at_once(path: Path, local: LocalState) -> Iterator[Add]:
    """Only torch knows how to lay out a sparse tensor, a subclass or a module's extra state."""
    tensors: dict[str, Tensor] = {}
    yield lambda names, values: tensors.update(dict.fromkeys(names, values))
    with path.open("wb") as stream:
        torch.save(local.filled_with(tensors), stream)
