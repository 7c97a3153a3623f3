"""The parameter groups to export for weights that come without an optimizer.

DeepSpeed fills its ZeRO shards by position and never looks at a name, so an order that is not the job's would scramble
the weights. Safetensors files are sorted by name, and do not say what is a parameter.
"""

import re
from collections import Counter, defaultdict
from typing import Any

import torch

from dsbackend.checkpoint.deepspeed_format.hints import ParameterGroups
from dsbackend.checkpoint.format import dtypes
from dsbackend.checkpoint.format.contents import BUFFER, FROZEN, TRAINED, Checkpoint, is_in_model_order, some
from dsbackend.errors import CheckpointError

_IN_A_SEQUENTIAL = re.compile(r"(\d+\.)*(weight|bias)")
_STATISTICS = ("running_mean", "running_var")


def find_groups(checkpoint: Checkpoint, named: ParameterGroups | None) -> list[list[str]] | None:
    """`named`, or else one group in the model's order; None if that is unknown. Sets the tensors' kinds to match."""
    tensors = checkpoint.tensors
    is_ordered = is_in_model_order(checkpoint) or _learn_from_transformers(checkpoint)
    for name, tensor in tensors.items() if "ranks" not in checkpoint.job else ():
        if tensor.dtype not in dtypes.CASTABLE or name.rpartition(".")[2] in _STATISTICS:
            tensor.kind = BUFFER if tensor.kind == TRAINED else tensor.kind
    if named is not None:
        return _use_named(checkpoint, named)
    if not any(tensor.kind == TRAINED for tensor in tensors.values()):  # A job without an optimizer saved it.
        for tensor in tensors.values():
            tensor.kind = TRAINED if tensor.kind == FROZEN else tensor.kind
    trained = [name for name, tensor in tensors.items() if tensor.kind == TRAINED]
    if is_ordered or len(trained) == 1:
        return [trained]
    if all(map(_IN_A_SEQUENTIAL.fullmatch, trained)):
        return [sorted(trained, key=_path)]
    return None


def _path(name: str) -> list[int]:
    """A module's own weight and bias come before its children."""
    return [{"weight": -2, "bias": -1}.get(part) or int(part) for part in name.split(".")]


def _use_named(checkpoint: Checkpoint, named: ParameterGroups) -> list[list[str]]:
    stored = checkpoint.names()
    if unknown := [repr(name) for group in named for name in group if name not in stored]:
        raise CheckpointError(f"The groups name {some(unknown)}, but {checkpoint.path} has no such tensor.")
    groups = [[stored[name] for name in group] for group in named]
    counts = Counter(name for group in groups for name in group)
    if repeated := [repr(name) for name, count in counts.items() if count > 1]:
        raise CheckpointError(f"The groups name {some(repeated)} more than once. Name a tied weight once.")
    if not counts:
        raise CheckpointError("The groups name no parameter.")
    for name, tensor in checkpoint.tensors.items():
        tensor.kind = TRAINED if name in counts else FROZEN if tensor.kind == TRAINED else tensor.kind
    return groups


def _learn_from_transformers(checkpoint: Checkpoint) -> bool:
    """Take the order, the buffers and the ties from the model that the config describes, if its names are these."""
    model = _empty_model(checkpoint.job.get("model_config"))
    if model is None:
        return False
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name, value in model.state_dict(keep_vars=True).items():
        names[value].append(name)
    stored = checkpoint.names()
    found = {value: {stored[name] for name in aliases if name in stored} for value, aliases in names.items()}
    if not all(found.values()) or set().union(*found.values()) != checkpoint.tensors.keys():
        return False
    tensors = {}
    for value, aliases in names.items():
        tensor = tensors[aliases[0]] = checkpoint.tensors[next(stored[name] for name in aliases if name in stored)]
        tensor.aliases = aliases[1:]
        tensor.kind = (
            tensor.kind if value.requires_grad else FROZEN if isinstance(value, torch.nn.Parameter) else BUFFER
        )
    checkpoint.tensors.clear()
    checkpoint.tensors.update(tensors)
    return True


def _empty_model(config: dict[str, Any] | None) -> torch.nn.Module | None:
    """Only a class of transformers' own is built, so no code from the checkpoint runs."""
    if not config or not config.get("architectures"):
        return None
    try:
        import transformers

        model_class = getattr(transformers, config["architectures"][0])
        if not issubclass(model_class, transformers.PreTrainedModel):
            return None
        # An attention implementation may name a kernel on the Hub.
        settings = {key: value for key, value in config.items() if "_implementation" not in key}
        with torch.device("meta"):
            return model_class(model_class.config_class.from_dict(settings, attn_implementation="eager"))
    except Exception:  # It is not installed, or does not know this model. The caller then asks for the groups.
        return None
