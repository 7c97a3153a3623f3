"""DeepSpeed's universal format: a folder per parameter under zero/, beside copies of the model files."""

from math import prod

import torch

from dsbackend.checkpoint.deepspeed_format import zero
from dsbackend.checkpoint.deepspeed_format.model import Weights
from dsbackend.checkpoint.deepspeed_format.tag_folder import TagFolder
from dsbackend.checkpoint.format import values
from dsbackend.checkpoint.format.contents import FROZEN, MASTER, WEIGHT, Array, SavedGroup, SavedTensor
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Shape

OPTIMIZER_FILE = "zero/optimizer_state.pt"
_FILES = {MASTER: "fp32.pt", "exp_avg": "exp_avg.pt", "exp_avg_sq": "exp_avg_sq.pt"}


def read_parameters(folder: TagFolder, weights: Weights, shapes: list[dict[str, Shape]]) -> list[SavedGroup]:
    """Overlay the weights, as the model files have them, with the full tensors under zero/.

    `shapes` has each group's parameters, or at stage 3 each sub-group's.
    """
    saved = folder.open(OPTIMIZER_FILE)
    tensors = weights.tensors
    groups = [zero.group_of(index, group, []) for index, group in enumerate(saved["param_groups"])]
    owners = {index: index for index in range(len(shapes))}
    scalars = {}
    if folder.is_stage3:
        inner = saved[zero.STATE]
        owners = {number: index for index, group in enumerate(inner["param_groups"]) for number in group["params"]}
        scalars = zero.scalars_of(inner["state"].get(0, {}))
    trained = {name: (owners[index], shape) for index, group in enumerate(shapes) for name, shape in group.items()}
    for name, (index, _) in trained.items():
        groups[index].params.append(name)

    aliases = {alias for tensor in tensors.values() for alias in tensor.aliases}
    listed = sorted(entry.name for entry in (folder.path / "zero").iterdir() if entry.is_dir())
    # A wrapped parameter's folder has its name in the module. A folder with its key holds a rounded copy.
    keys = weights.keys_of(name for name in listed if name not in tensors)
    present = {name: name for name in listed if name in tensors} | {key: name for name, key in keys.items()}
    dtype = next((tensor.dtype for tensor in tensors.values() if tensor.kind == FROZEN), "float32")
    for name in dict.fromkeys([*trained, *present]):
        if name in aliases or (name in tensors and name not in trained and folder.model_degree == 1):
            continue
        stored = present.get(name, name)
        has_moments = any((folder.path / "zero" / stored).glob("exp_avg*.pt"))
        roles = list(_FILES) if has_moments or (name in trained and _any_moments(folder)) else [MASTER]
        arrays = {role: _read(folder, stored, _FILES[role], trained.get(name, (0, None))[1]) for role in roles}
        tensor = tensors.setdefault(name, SavedTensor((), dtype, FROZEN))
        tensor.shape, tensor.arrays = arrays[MASTER].shape, {}
        if name not in trained and not has_moments:
            tensor.arrays[WEIGHT] = arrays[MASTER]
            continue
        if (folder.path / "zero" / stored / "step.pt").is_file():
            scalars = values.plain({"step": folder.open(f"zero/{stored}/step.pt").content})
        zero.add_trained(tensor, arrays, scalars)
    return groups


def _any_moments(folder: TagFolder) -> bool:
    return any(folder.path.glob("zero/*/exp_avg.pt"))


def _read(folder: TagFolder, name: str, file: str, shape: Shape | None) -> Array:
    archive = folder.open(f"zero/{name}/{file}")
    if not isinstance(archive.content, torch.Tensor):
        return archive.find(archive["param"]).array()
    flat = archive.content  # From stage 3.
    if shape is None or flat.numel() < prod(shape):
        raise CheckpointError(f"{archive.path} does not match the shape that the model file gives for {name!r}.")
    return zero.JoinedVector([archive.find(flat)]).array(0, shape)
