"""The operations that a transformer needs to train on a token, counted from its shapes, for MFU.

Recomputation is left out, and causal attention is not halved. flops.py measures what a forward really runs.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from dsbackend.patching.transformers import experts_per_token, layer_configs, size_in
from dsbackend.sharding.spec import spec_of

_OTHER_MODALITIES = ("vision", "visual", "audio")  # Tokens of text do not pass through these towers.


class ModelFlops(NamedTuple):
    """Forward and backward together."""

    weights: float  # For each token.
    attention: float  # For each pair of tokens in a sequence.

    def per_token(self, seq_len: float) -> float:
        return self.weights + self.attention * seq_len


def count_flops(model: nn.Module, tensor_size: int = 1) -> ModelFlops:
    """It reads no values, so the model may be partitioned or on the meta device.

    `tensor_size` is for layers that the program has split itself, as Megatron's are.
    """
    config = _text_config(model)
    return ModelFlops(
        _count_weights(model, experts_per_token(config), tensor_size),
        12 * _attention_width(model, layer_configs(config)),
    )


def has_two_sequences(model: nn.Module) -> bool:
    """An encoder-decoder's operations depend on two lengths, so no count for a token is right."""
    return any(getattr(vars(module).get("config"), "is_encoder_decoder", False) for module in model.modules())


def _attention_width(module: nn.Module, layers: Sequence[Any]) -> int:
    """The heads times their size, summed over the layers. transformers' layers are known by the name of their class."""
    if isinstance(module, nn.MultiheadAttention):
        return module.embed_dim
    within = sum(_attention_width(child, layers) for _, child in _text_children(module))
    if within or not type(module).__name__.endswith("Attention"):
        return within
    size = partial(size_in, layers[size_in(module, "layer_idx") % len(layers)])
    heads = size("num_attention_heads")
    if size("qk_nope_head_dim"):  # In latent attention, keys are wider than values.
        return heads * (size("qk_nope_head_dim") + size("qk_rope_head_dim") + size("v_head_dim")) // 2
    return heads * size("head_dim") or (size("hidden_size") if heads else 0)


def _text_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in module.named_children() if not name.startswith(_OTHER_MODALITIES)]


def _count_weights(module: nn.Module, top_k: int, tensor_size: int) -> float:
    """A weight that is tied counts at each use. A frozen one needs no gradient, which is a third of the work."""
    if isinstance(module, nn.Embedding) or hasattr(module, "num_embeddings"):
        return 0
    matrices = [param for param in module.parameters(recurse=False) if len(_shape(param)) > 1]
    total: float = sum((6 if each.requires_grad else 4) * _numel(each, module, tensor_size) for each in matrices)
    top_k = getattr(dict(module.named_children()).get("gate"), "k", top_k)  # That of DeepSpeed's MoE layer.
    for name, child in _text_children(module):
        share = top_k / _num_experts(child) if name == "experts" and top_k and _num_experts(child) else 1
        total += share * _count_weights(child, top_k, tensor_size)
    return total


def _shape(param: Tensor) -> tuple[int, ...]:
    return spec_of(param).global_shape or getattr(param, "ds_shape", None) or param.shape


def _numel(param: Tensor, module: nn.Module, tensor_size: int) -> int:
    if isinstance(module, nn.Linear) and hasattr(param, "quant_state"):  # bitsandbytes packs two values in a byte.
        return module.in_features * module.out_features
    spec = spec_of(param)
    return math.prod(_shape(param)) * (tensor_size if spec.is_tensor_parallel and not spec.global_shape else 1)


def _num_experts(experts: nn.Module) -> int:
    """Those whose weights have been counted: a list of modules, or weights that are stacked."""
    for module in experts.modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return len(module)
        if stacked := [shape for shape in map(_shape, module.parameters(recurse=False)) if len(shape) == 3]:
            return stacked[0][0]
    return 0


def _text_config(model: nn.Module) -> Any:
    """That of the transformers model within, if there is one."""
    configs: Iterator[Any] = (vars(module).get("config") for module in model.modules())
    return next((config.get_text_config() for config in configs if hasattr(config, "get_text_config")), None)
