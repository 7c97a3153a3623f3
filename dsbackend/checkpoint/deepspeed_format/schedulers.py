"""DeepSpeed drops an optimizer's empty groups and dsbackend keeps them, while torch's schedulers list a rate per group.

The Trainer always makes two groups, for decayed and undecayed parameters. With LoRA the second is empty.
"""

from pathlib import Path
from typing import Any

from dsbackend.checkpoint.format import pickles
from dsbackend.checkpoint.format.contents import Checkpoint

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")


def for_deepspeed(state: Any, checkpoint: Checkpoint) -> Any:
    """A scheduler's state without the entries of the empty groups."""
    if not isinstance(state, dict):
        return state
    groups = checkpoint.groups
    listed = [key for key in _PER_GROUP if isinstance(state.get(key), list) and len(state[key]) == len(groups)]
    return state | {key: [v for v, group in zip(state[key], groups, strict=True) if group.params] for key in listed}


def for_dsbackend(state: Any, checkpoint: Checkpoint) -> Any:
    """The files do not say whether a group was dropped. Where one may have been, the job keeps its own base rates."""
    are_matrices = {len(checkpoint.tensors[name].shape) > 1 for group in checkpoint.groups for name in group.params}
    if not isinstance(state, dict) or len(checkpoint.groups) != 1 or len(are_matrices) != 1:
        return state
    return {key: value for key, value in state.items() if key != "base_lrs"}


def convert_file(path: Path, checkpoint: Checkpoint, to_deepspeed: bool) -> None:
    """Rewrite a copy of the Trainer's scheduler.pt for the other backend."""
    state = pickles.load(path, path, trust=False, inert=True)
    pickles.save((for_deepspeed if to_deepspeed else for_dsbackend)(state, checkpoint), path)
