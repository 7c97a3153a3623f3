"""DeepSpeed drops an optimizer's empty groups and dsbackend keeps them, while torch's schedulers list a rate per group.

The Trainer always makes two groups, for decayed and undecayed parameters. With LoRA the second is empty.
"""

from pathlib import Path
from typing import Any

from dsbackend.checkpoint.format import pickles
from dsbackend.checkpoint.format.contents import Checkpoint

PER_GROUP_KEYS = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")


def for_deepspeed(state: Any, checkpoint: Checkpoint) -> Any:
    """A scheduler's state without the entries of the empty groups."""
    if not isinstance(state, dict):
        return state
    groups = checkpoint.groups
    listed = [key for key in PER_GROUP_KEYS if isinstance(state.get(key), list) and len(state[key]) == len(groups)]
    return state | {key: [v for v, group in zip(state[key], groups, strict=True) if group.params] for key in listed}


def convert_file(path: Path, checkpoint: Checkpoint) -> None:
    """Rewrite a copy of the Trainer's scheduler.pt for DeepSpeed. A job of ours takes either form."""
    pickles.save(for_deepspeed(pickles.load(path, path, trust=False, inert=True), checkpoint), path)
