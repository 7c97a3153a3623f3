"""A checkpoint's tensors, arranged as the client's own `save_pretrained` would arrange them.

A checkpoint has the names of the module that the engine was given. That may be a wrapper of the transformers model:
PEFT's, TRL's with a value head, or a sentence-transformers pipeline.
"""

import glob
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dsbackend.checkpoint.format.contents import TRAINED, Checkpoint, SavedTensor
from dsbackend.checkpoint.huggingface import companions, weights
from dsbackend.errors import CheckpointError
from dsbackend.log import logger

Tensors = dict[str, SavedTensor]

MODEL, ADAPTER, VALUE_HEAD = Path("model"), Path("adapter_model"), Path("value_head")
_PEFT_PREFIX = "base_model.model."
_OF_AN_ADAPTER = re.compile(
    r"(?P<layer>.*)\.(?P<kind>lora_\w+|modules_to_save|trainable_tokens_delta)\.(?P<adapter>[^.]+)(?P<rest>\..*)?"
)


@dataclass
class PretrainedFolder:
    """What a folder is to hold. All paths that are keys are relative to it."""

    weights: dict[Path, Tensors]  # By the file's path, less its suffix.
    model_config: dict[str, Any] | None
    adapter_configs: dict[Path, dict[str, Any]] = field(default_factory=dict)
    tokenizer_files: dict[Path, Path] = field(default_factory=dict)
    other_files: dict[Path, Path] = field(default_factory=dict)


def as_saved(checkpoint: Checkpoint, tensors: Tensors) -> PretrainedFolder:
    """The tensors under the checkpoint's own names, with the model's config alone."""
    return PretrainedFolder({MODEL: tensors}, checkpoint.job.get("model_config"))


def arrange(checkpoint: Checkpoint, tensors: Tensors, trust: bool) -> PretrainedFolder:
    """The folder that the client's `from_pretrained` loads."""
    beside = companions.folders_beside(checkpoint)
    folder = as_saved(checkpoint, tensors)
    folder.tokenizer_files = companions.tokenizer_files(beside)
    folder.other_files = companions.model_files(beside)
    _unwrap_sentence_transformer(folder)
    _unwrap_value_head(folder)
    if folder.weights[MODEL] is not tensors or not folder.model_config:  # A saved config names the wrapper's class.
        folder.model_config = next(filter(None, map(weights.model_config, beside)), folder.model_config)
    if checkpoint.path.name in weights.ADAPTER_NAMES and (
        path := companions.nearest(beside, weights.ADAPTER_CONFIG_NAME)
    ):
        folder.weights = {ADAPTER: tensors}
        folder.adapter_configs[Path(path.name)] = weights.read_json(path)
    else:
        _extract_adapters(folder, checkpoint, beside, trust)
    if folder.adapter_configs:
        folder.model_config = None  # With it, `from_pretrained` would look for the base model's weights here.
    return folder


def _unwrap_sentence_transformer(folder: PretrainedFolder) -> None:
    """Each module of the pipeline has a folder, which modules.json names. The transformer's is the top one."""
    listing = folder.other_files.get(Path("modules.json"))
    if listing is None:
        return
    tensors = folder.weights[MODEL]
    paths = _module_paths(listing)
    if not all(name.partition(".")[0] in paths for name in tensors):
        return  # These are not the pipeline's tensors, or they are the transformer's alone.
    folder.weights[MODEL] = {}
    for module, path in paths.items():
        own = _within(tensors, f"{module}.")
        for attribute in ("auto_model.", "model."):
            if own and all(name.startswith(attribute) for name in own):
                own = _within(own, attribute)
                break
        if own:
            folder.weights[path / MODEL] = own
        for name, file in companions.files_in(listing.parent, [glob.escape(path.name)] if path.name else []).items():
            if file.suffix not in (".safetensors", ".bin"):
                folder.other_files[name] = file


def _module_paths(listing: Path) -> dict[str, Path]:
    try:
        paths = {module["name"]: Path(module["path"]) for module in json.loads(listing.read_bytes())}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{listing} is not a list of modules: {error!r}. Restore it from a copy.") from error
    for path in paths.values():
        if path.name == ".." or path != Path(path.name):
            raise CheckpointError(
                f"{listing} points to {str(path)!r}, which is not a folder in its own. Do not trust it."
            )
    return paths


def _unwrap_value_head(folder: PretrainedFolder) -> None:
    """LLaMA-Factory reads the head from a file of its own, and TRL reads it from among the model's weights."""
    tensors = folder.weights[MODEL]
    body = _within(tensors, "pretrained_model.")
    head = {name: tensor for name, tensor in tensors.items() if name.startswith("v_head.")}
    if body and head and len(body) + len(head) == len(tensors):
        folder.weights |= {MODEL: body | head, VALUE_HEAD: head}


def _extract_adapters(folder: PretrainedFolder, checkpoint: Checkpoint, beside: list[Path], trust: bool) -> None:
    """Put LoRA adapters in place of the model. As with PEFT, each but the default one gets a folder of its name."""
    tensors = {name: t for name, t in folder.weights[MODEL].items() if name not in folder.weights.get(VALUE_HEAD, ())}
    matches = filter(None, map(_OF_AN_ADAPTER.fullmatch, tensors))
    names = dict.fromkeys(match["adapter"] for match in matches if match["adapter"] not in ("weight", "bias"))
    adapters: dict[Path, Tensors] = {}
    configs: dict[Path, dict[str, Any]] = {}
    for name in names:
        saved_in = Path("" if name == "default" else name)
        path = companions.nearest(beside, str(saved_in / weights.ADAPTER_CONFIG_NAME))
        config = checkpoint.job.get("adapter_configs", {}).get(name) or (path and weights.read_json(path))
        if not config or config.get("peft_type") != "LORA" or len(saved_in.parts) > 1:
            logger.warning(
                f"{checkpoint.path} has PEFT's adapter {name!r}, but no LoRA config for it was saved or lies beside "
                "it. The weights keep their names in the PEFT model, so load them with `load_state_dict`."
            )
            return
        own = _renamed(tensors, partial(_name_in_adapter, name))
        if path and (file := weights.find(path.parent, weights.ADAPTER_NAMES)):
            # PEFT also saves frozen embeddings that were resized, which the Trainer leaves out of the checkpoint.
            saved = weights.open_weights(file, trust).tensors
            own |= {key: tensor for key, tensor in saved.items() if key not in own and ".lora_" not in key}
        place = saved_in if len(names) > 1 else Path()
        adapters[place / ADAPTER] = own
        configs[place / weights.ADAPTER_CONFIG_NAME] = config
    if adapters:
        del folder.weights[MODEL]
        folder.weights |= adapters
        folder.adapter_configs = configs


def _name_in_adapter(adapter: str, name: str, tensor: SavedTensor) -> str | None:
    """PEFT's files leave the adapter's name out. Weights of the base model that were trained, such as biases, stay."""
    name = _PEFT_PREFIX + name.removeprefix(_PEFT_PREFIX)  # A model's own `add_adapter` puts no wrapper around it.
    match = _OF_AN_ADAPTER.fullmatch(name)
    if match is None:
        return name if tensor.kind == TRAINED and ".original_module." not in name else None
    if match["adapter"] != adapter:
        return None
    kind = "" if match["kind"] == "modules_to_save" else f".{match['kind']}"
    rest = "" if match["kind"] == "lora_magnitude_vector" else match["rest"] or ""
    return match["layer"] + kind + rest


def _within(tensors: Tensors, prefix: str) -> Tensors:
    return _renamed(tensors, lambda name, _: name.removeprefix(prefix) if name.startswith(prefix) else None)


def _renamed(tensors: Tensors, rename: Callable[[str, SavedTensor], str | None]) -> Tensors:
    """A name for which `rename` gives None is dropped, and so is a tensor that is left with no name."""
    renamed = {}
    for name, tensor in tensors.items():
        if names := [new for old in (name, *tensor.aliases) if (new := rename(old, tensor))]:
            renamed[names[0]] = replace(tensor, aliases=names[1:])
    return renamed
