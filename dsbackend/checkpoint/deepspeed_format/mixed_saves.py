"""Telling that DeepSpeed's model file and its shards are from two saves, as a cut-off save or copy leaves them.

The files carry no id of their save. The step counts are a first sign, but they also differ after a resume without the
optimizer's state, so a second one has to agree.
"""

import torch

from dsbackend.checkpoint.deepspeed_format.archive import Archive
from dsbackend.checkpoint.deepspeed_format.model import Weights, rounds_to
from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.contents import SavedGroup
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.errors import CheckpointError
from dsbackend.log import logger

_WAY_OUT = "A save or a copy of it was cut off. Copy the tag again, or use another."


def check_masters(model: Archive, shard: Archive, groups: list[SavedGroup], weights: Weights) -> None:
    """At stages 1 and 2 the model file has the masters too, rounded."""
    if _steps_apart(model, groups, weights) == 0:  # Then weights that differ are edits by user code.
        return
    reader = Reader(check_members=False)
    for group in groups:
        names = [name for name in group.params if name in weights.stored and name in weights.tensors]
        for name in _sample(names, weights):
            array = weights.tensors[name].best
            master = torch.from_numpy(dtypes.cast(reader.read(array, repr(name)), array.dtype, "float32", name))
            if not rounds_to(master, weights.stored[name].tensor):
                raise CheckpointError(
                    f"{model.path} and the shards beside it, such as {shard.path.name}, are from two saves: they have "
                    f"different values for {name!r}. {_WAY_OUT}"
                )


def check_stage3(model: Archive, shard: Archive, groups: list[SavedGroup], weights: Weights) -> None:
    """At stage 3 no value is saved twice."""
    apart = _steps_apart(model, groups, weights)
    if apart is None or abs(apart) <= 1:  # Older releases took a step at start-up.
        return
    cause = f"{model.path} is {abs(apart)} steps {'ahead of' if apart > 0 else 'behind'} {shard.path.name}"
    if model.path.stat().st_mtime_ns > shard.path.stat().st_mtime_ns:  # A save writes the shards last.
        raise CheckpointError(
            f"{cause} and was written after it, so they are from two saves. {_WAY_OUT} If instead the run once resumed "
            "without its optimizer's state, `touch` the shards."
        )
    logger.warning(f"{cause}. Unless the run once resumed without its optimizer's state, they are from two saves.")


def _steps_apart(model: Archive, groups: list[SavedGroup], weights: Weights) -> int | None:
    """By how many updates the model file is ahead of the optimizer, if that counts them."""
    tensors = (weights.tensors[name] for group in groups for name in group.params if name in weights.tensors)
    steps = [int(tensor.scalars["step"]) for tensor in tensors if tensor.scalars.get("step") is not None]
    if not steps or not isinstance(model.get("global_steps"), int):
        return None
    return model["global_steps"] - (model.get("skipped_steps") or 0) - max(steps)


def _sample(names: list[str], weights: Weights) -> list[str]:
    """The smallest matrix that starts in each shard, so that little is read. A norm may not have moved in 16 bits."""
    by_shard = {}
    for name in sorted(
        names, key=lambda name: (len(weights.tensors[name].shape) > 1, -weights.tensors[name].best.nbytes)
    ):
        if pieces := weights.tensors[name].best.pieces:
            by_shard[pieces[0].source] = name
    return list(by_shard.values())
