"""A transformers model on the meta device, with the folder of its safetensors.

Its buffers are made or read at once. Its parameters are only told where their values are, and each rank reads its own
range of them when ZeRO makes their buckets.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Set
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.checkpoint.format.contents import WEIGHT, some
from dsbackend.checkpoint.format.storage import RangeReader
from dsbackend.checkpoint.huggingface import weights
from dsbackend.checkpoint.huggingface.conversions import convert_names
from dsbackend.checkpoint.huggingface.lazy import InFile, LazyTensor
from dsbackend.errors import CheckpointError, ConfigError, UnsupportedError
from dsbackend.log import logger
from dsbackend.patching.peft import base_layer_of, is_plain_lora, merged_name
from dsbackend.patching.transformers import is_pretrained_model
from dsbackend.sharding.layout import Box
from dsbackend.zero.stored_weights import is_stored, replace_tensor, set_source

_KEY = "dsbackend.pretrained_path"


@torch.no_grad()
def open_pretrained(root: nn.Module, path: str | None, logs: bool, held: Set[Tensor]) -> None:
    """Prepare the transformers models in `root` that are on the meta device. `path` wins over a model's own folder.

    Only the parameters that this rank has `held` count, because a pipeline puts other stages' on the meta device.
    """
    models = [model for model in _outermost_models(root) if any(map(_lacks_values, held & {*model.parameters()}))]
    if path is not None and len(models) != 1 and not any(map(is_stored, root.parameters())):
        raise ConfigError(
            f"{_KEY} is for one transformers model on the meta device, and {type(root).__name__} has {len(models)}. "
            'Build the model within `torch.device("meta")`, or leave the key out.'
        )
    for model in models:
        if path is not None or (model.name_or_path and os.path.isdir(model.name_or_path)):
            _open(root, model, Path(path or model.name_or_path), logs)


def _open(root: nn.Module, model: Any, folder: Path, logs: bool) -> None:
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(merged_name(name))
    wanted = {name: tensor for tensor, own in names.items() for name in own}
    found = convert_names(model, wanted, _stored_tensors(folder))
    sources: dict[Tensor, LazyTensor] = {}
    for tensor, own in names.items():
        if tensor.is_meta and (name := next((name for name in own if name in found), None)):
            if found[name].shape != tensor.shape:
                raise CheckpointError(
                    f"{name} has the shape {list(found[name].shape)} in {folder}, but {list(tensor.shape)} in the "
                    "model. Build the model from that folder's config."
                )
            sources[tensor] = found[name]

    adapters = {param: layer for layer in model.modules() for param in _lora_parameters(layer)}
    new = [param for param in model.parameters() if param.is_meta and param not in sources and param not in adapters]
    in_base = set(model.base_model.parameters())
    if missing := [names[param][0] for param in new if param in in_base]:
        raise CheckpointError(
            f"{folder} has no weights for {some(missing)}. Build the model from that folder's config."
        )
    _initialize(model, [*new, *(buffer for buffer in model.buffers() if buffer.is_meta and buffer not in sources)])
    for layer in dict.fromkeys(layer for param, layer in adapters.items() if param.is_meta):
        _initialize_lora(root, layer)
    for tensor, source in sources.items():
        if isinstance(tensor, nn.Parameter):
            set_source(tensor, source)
        else:
            replace_tensor(tensor, torch.empty_like(tensor, device="cpu"))
            source.read_into(tensor, Box.full(tensor.shape))
    if logs:
        logger.info(f"Each rank reads its own part of {type(model).__name__} from {folder}.")
        if new:
            logger.warning(f"{folder} has no weights for {some([names[param][0] for param in new])}. They are new.")
        if unused := [name for name in found if name not in wanted]:
            logger.warning(f"The model has no place for {some(unused)} of {folder}.")


def _stored_tensors(folder: Path) -> dict[str, InFile]:
    file = weights.find(folder, (weights.SINGLE_NAME, weights.INDEX_NAME))
    if file is None:
        raise CheckpointError(
            f"The model is on the meta device, but {folder} has no {weights.SINGLE_NAME} or {weights.INDEX_NAME}. Set "
            f"{_KEY} to a local folder that has."
        )
    checkpoint = weights.open_weights(file)
    if checkpoint.job.get("model_config", {}).get("quantization_config"):
        raise UnsupportedError(f"The weights in {folder} are quantized. Load them with from_pretrained.")
    reader = RangeReader()
    return {
        name: InFile(tensor.arrays[WEIGHT], reader)
        for first, tensor in checkpoint.tensors.items()
        for name in (first, *tensor.aliases)
    }


def _initialize(model: Any, tensors: Collection[Tensor]) -> None:
    """Have the model's own initializer compute these, as `from_pretrained` does. It skips meta tensors."""
    with_values = {param for param in model.parameters() if not param.is_meta}
    for tensor in tensors:
        replace_tensor(tensor, torch.full_like(tensor, _unset(tensor), device="cpu"))
    fresh = set(tensors)

    def visit(module: nn.Module, owner: Any) -> None:
        owner = module if is_pretrained_model(module) else owner
        for child in module.children():
            visit(child, owner)
        # An initializer may also reach one level down.
        near = {tensor for each in (module, *module.children()) for tensor in _own_tensors(each)}
        if near & fresh and not near & with_values:
            owner._init_weights(module)

    visit(model, model)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor in fresh and tensor.dtype != torch.bool and (tensor.isnan() | (tensor == _unset(tensor))).any():
            raise UnsupportedError(
                f"{name} is not in the folder, and {type(model).__name__} cannot compute it after its constructor. "
                "Build the model within accelerate's `init_empty_weights()`, which leaves buffers off the meta device."
            )


def _initialize_lora(root: Any, layer: Any) -> None:
    """PEFT moves an adapter to its base layer's device, and so loses its first values."""
    for param in _lora_parameters(layer):
        replace_tensor(param, torch.empty_like(param, device="cpu"))
    configs = next(vars(module)["peft_config"] for module in root.modules() if "peft_config" in vars(module))
    for adapter in (*layer.lora_A, *layer.lora_embedding_A):
        if (method := configs[adapter].init_lora_weights) not in (True, "gaussian"):
            raise UnsupportedError(f"init_lora_weights={method!r} cannot be used on the meta device. Use zero.Init.")
        layer.reset_lora_parameters(adapter, method)


def _lora_parameters(layer: nn.Module) -> list[nn.Parameter]:
    base = base_layer_of(layer) if "base_layer" in dict(layer.named_children()) and is_plain_lora(layer) else None
    return [] if base is None else [param for name, param in layer.named_parameters() if name.startswith("lora_")]


def _outermost_models(module: nn.Module) -> Iterator[Any]:
    if is_pretrained_model(module):
        yield module
        return
    for child in module.children():
        yield from _outermost_models(child)


def _own_tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(recurse=False), module.buffers(recurse=False))


def _lacks_values(param: Tensor) -> bool:
    return param.is_meta and not is_stored(param)


def _unset(tensor: Tensor) -> float:
    """A value that no initializer leaves."""
    if tensor.dtype == torch.bool:
        return False
    return torch.nan if tensor.is_floating_point() or tensor.is_complex() else torch.iinfo(tensor.dtype).max
