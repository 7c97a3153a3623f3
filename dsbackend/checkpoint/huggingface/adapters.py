"""PEFT's adapters. PEFT loads one that lacks tensors with only a warning, so `verify` looks closer."""

import re

from dsbackend.checkpoint.format.contents import Checkpoint, some
from dsbackend.checkpoint.huggingface import weights
from dsbackend.errors import CheckpointError

_FACTOR = re.compile(r"(?P<layer>.*\.lora_(?:embedding_)?)[AB](?P<rest>\.weight)?")


def check_adapter(adapter: Checkpoint) -> None:
    config_path = adapter.path.with_name(weights.ADAPTER_CONFIG_NAME)
    config = weights.read_json(config_path)
    if "peft_type" not in config:
        raise CheckpointError(f"{config_path} has no peft_type, so PEFT cannot load the adapter beside it.")
    matches = filter(None, map(_FACTOR.fullmatch, adapter.tensors))
    pairs = dict.fromkeys(tuple(f"{match['layer']}{side}{match['rest'] or ''}" for side in "AB") for match in matches)
    if missing := [repr(name) for pair in pairs for name in pair if name not in adapter.tensors]:
        raise CheckpointError(f"{adapter.path} is missing {some(missing)}. Merge a checkpoint of that run instead.")
    if config["peft_type"] != "LORA":
        return
    if not pairs:
        raise CheckpointError(
            f"{adapter.path} has no lora_A or lora_B tensors. Merge a checkpoint of that run instead."
        )
    # With these settings layers have ranks of their own.
    rank = None if config.get("rank_pattern") or config.get("target_parameters") else config.get("r")
    for down, up in pairs:
        a, b = adapter.tensors[down].shape, adapter.tensors[up].shape
        if min(len(a), len(b)) < 2 or (len(a) == 2 and (a[0] != b[1] or rank not in (None, a[0]))):
            raise CheckpointError(
                f"{down!r} and {up!r} in {adapter.path} have the shapes {list(a)} and {list(b)}, which are not the "
                f"factors of the rank that {config_path.name} gives. They are shards, or from another adapter."
            )
