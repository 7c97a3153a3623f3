"""What is wrong with a checkpoint although its checksums match, because its writer was at fault."""

from math import prod

from dsbackend.checkpoint.format import dtypes, manifest
from dsbackend.checkpoint.format.contents import BUFFER, MASTER, WEIGHT, Array, Checkpoint, File, some
from dsbackend.errors import CheckpointError


def check_sizes(checkpoint: Checkpoint) -> None:
    """Refuse sizes that the files cannot hold, before any time or memory is spent on them."""
    what = "its files"
    try:
        for name, tensor in checkpoint.tensors.items():
            what = repr(name)
            if tensor.dtype not in dtypes.SAFETENSORS_CODES or not tensor.arrays.keys() & {WEIGHT, MASTER}:
                raise ValueError("it has no weights, or none of a known dtype")
        for what, array in checkpoint.arrays():  # noqa: B007
            _check_array(array)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise CheckpointError(
            f"{checkpoint.path} gives an impossible description of {what}: {error}. Use another checkpoint."
        ) from error


def _check_array(array: Array) -> None:
    if not all(type(size) is int and 0 <= size < 1 << 48 for size in array.shape):
        raise ValueError(f"its shape is {list(array.shape)}")
    itemsize = dtypes.itemsize(array.dtype)
    for piece in array.pieces:
        for start, size, limit in zip(*piece.box, array.shape, strict=True):
            if not 0 <= start <= start + size <= limit:
                raise ValueError(f"a piece of the size {list(piece.box.sizes)} lies outside {list(array.shape)}")
        if isinstance(file := piece.source, File):
            end = piece.offset + (piece.stored or piece.box).numel * itemsize
            if not 0 <= file.header_size <= piece.offset <= end <= file.size:
                raise ValueError(f"a piece or the header lies outside the {file.size:,} bytes of {file.path.name}")
    if (held := sum(piece.box.numel for piece in array.pieces)) < prod(array.shape):
        raise ValueError(f"its shape is {list(array.shape)}, but the files hold {held:,} elements, so it is incomplete")


def check_not_empty(checkpoint: Checkpoint) -> None:
    """Outside the engine a stage 3 parameter has the shape [0], and programs save it so by mistake."""
    parameters = {name: tensor.shape for name, tensor in checkpoint.tensors.items() if tensor.kind != BUFFER}
    if not checkpoint.tensors:
        raise CheckpointError(f"{checkpoint.path} holds no weights. Check the path, and how it was saved.")
    if not any(map(prod, parameters.values())):
        empty = list(parameters)
    elif checkpoint.format == manifest.FORMAT and "ranks" in checkpoint.job:  # The engine knows the real shapes.
        return
    else:  # Small parameters stay unsharded at stage 3, and a bias of a pruned layer may really be empty.
        empty = [name for name, shape in parameters.items() if shape == (0,) and name.endswith("weight")]
    if empty:
        raise CheckpointError(
            f"{checkpoint.path} has empty tensors in place of {some([repr(name) for name in empty])}, as when a ZeRO "
            "stage 3 model is saved without gathering it. Merge a checkpoint of that run to get its weights."
        )
