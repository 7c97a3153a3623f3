"""DeepSpeed's BERT-style transformer layer, with its parameter names, on our kernels and torch's SDPA."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import dsbackend_kernels as kernels
from dsbackend.device.current import set_device_index
from dsbackend.errors import ConfigError, UnsupportedError


@dataclass(eq=False)
class DeepSpeedTransformerConfig:
    """The settings of a `DeepSpeedTransformerLayer`. As in DeepSpeed, -1 means "not given".

    Args:
        batch_size: Not needed, because there is no workspace to size.
        hidden_size: The size of a token's input and output.
        intermediate_size: The MLP's width. The default is four times `hidden_size`.
        heads: The number of attention heads.
        attn_dropout_ratio: The dropout on the attention weights.
        hidden_dropout_ratio: The dropout before each residual add.
        num_hidden_layers: The model's depth, for `adjust_init_range`.
        initializer_range: The standard deviation of the weights that are drawn.
        layer_norm_eps: The norms' epsilon.
        local_rank: If given, the device to select.
        seed: Not needed. Dropout draws from torch's generator, which `torch.manual_seed` seeds.
        fp16: Not needed. The dtype is that of the parameters.
        pre_layer_norm: Whether the norms come before attention and the MLP, or after the residual adds.
        normalize_invertible: Tunes DeepSpeed's kernels, and changes nothing here.
        gelu_checkpoint: Whether backward recomputes the GELU, to save memory.
        adjust_init_range: Whether the output weights are drawn smaller in a deeper model.
        attn_dropout_checkpoint: Tunes DeepSpeed's kernels, and changes nothing here.
        stochastic_mode: Tunes DeepSpeed's kernels, and changes nothing here.
        return_tuple: Whether the output comes in a tuple.
        training: Not needed. The module's own mode counts.
    """

    batch_size: int = -1
    hidden_size: int = -1
    intermediate_size: int = -1
    heads: int = -1
    attn_dropout_ratio: float = -1
    hidden_dropout_ratio: float = -1
    num_hidden_layers: int = -1
    initializer_range: float = -1
    layer_norm_eps: float = 1e-12
    local_rank: int = -1
    seed: int = -1
    fp16: bool = False
    pre_layer_norm: bool = True
    normalize_invertible: bool = False
    gelu_checkpoint: bool = False
    adjust_init_range: bool = True
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False
    return_tuple: bool = False
    training: bool = True

    def __post_init__(self) -> None:
        self.layer_id = -1
        if self.intermediate_size <= 0:
            self.intermediate_size = 4 * self.hidden_size

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> "DeepSpeedTransformerConfig":
        config = cls()
        vars(config).update(json_object)
        config.__post_init__()
        return config

    @classmethod
    def from_json_file(cls, json_file: str | Path) -> "DeepSpeedTransformerConfig":
        return cls.from_dict(json.loads(Path(json_file).read_bytes()))  # As bytes: DeepSpeed's files are UTF-16.


class DeepSpeedTransformerLayer(nn.Module):
    """Self-attention and a tanh-GELU MLP.

    Args:
        config: The layer's settings.
        initial_weights: Those of the query, key, value, attention output, attention norm, MLP input, MLP output and
            layer norm, in that order. Without them the weights are drawn.
        initial_biases: The biases, in the same order.
    """

    layer_id = 0

    def __init__(
        self,
        config: DeepSpeedTransformerConfig,
        initial_weights: Sequence[Tensor] | None = None,
        initial_biases: Sequence[Tensor | None] | None = None,
    ) -> None:
        super().__init__()
        _check(config, is_drawn=initial_weights is None)
        self.config = config
        config.layer_id = DeepSpeedTransformerLayer.layer_id
        DeepSpeedTransformerLayer.layer_id += 1
        if config.local_rank >= 0:
            set_device_index(config.local_rank)

        hidden, inner = config.hidden_size, config.intermediate_size
        self.attn_qkvw, self.attn_qkvb = _weight_and_bias(3 * hidden, hidden)
        self.attn_ow, self.attn_ob = _weight_and_bias(hidden, hidden)
        self.attn_nw, self.attn_nb = _weight_and_bias(hidden)
        self.inter_w, self.inter_b = _weight_and_bias(inner, hidden)
        self.output_w, self.output_b = _weight_and_bias(hidden, inner)
        self.norm_w, self.norm_b = _weight_and_bias(hidden)
        if initial_weights is None:
            self.init_transformer_weights(config.adjust_init_range)
        else:
            self.attn_qkvw = nn.Parameter(torch.cat([weight.detach() for weight in initial_weights[:3]]))
            self._adopt(("attn_ow", "attn_nw", "inter_w", "output_w", "norm_w"), initial_weights[3:])
        if initial_biases is not None:  # As in DeepSpeed, those of the query, key and value start at zero regardless.
            self._adopt(("attn_ob", "attn_nb", "inter_b", "output_b", "norm_b"), initial_biases[3:])

    def _adopt(self, names: Sequence[str], tensors: Sequence[Any]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            setattr(self, name, tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor))

    @torch.no_grad()
    def init_transformer_weights(self, adjust_init_range: bool = False) -> None:
        std = output_std = self.config.initializer_range
        # DeepSpeed adjusts only on local rank 0, whose weights are the ones broadcast.
        if adjust_init_range and self.config.local_rank == 0:
            output_std = std / math.sqrt(2 * self.config.num_hidden_layers)
        self.attn_qkvw.normal_(std=std)
        self.attn_ow.normal_(std=output_std)
        self.inter_w.normal_(std=std)
        self.output_w.normal_(std=output_std)
        for weight in (self.attn_nw, self.norm_w):
            weight.fill_(1)
        for bias in (self.attn_qkvb, self.attn_ob, self.attn_nb, self.inter_b, self.output_b, self.norm_b):
            bias.zero_()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Any = None,
        layer_head_mask: Any = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        past_key_value: Any = None,
        output_attentions: bool = False,
        grads: Any = None,
    ) -> Tensor | tuple[Tensor]:
        """`hidden_states` is (batch, tokens, hidden). `attention_mask` is added to the attention scores."""
        extras = (head_mask, layer_head_mask, encoder_hidden_states, encoder_attention_mask, past_key_value, grads)
        if output_attentions or any(extra is not None for extra in extras):
            raise UnsupportedError(
                "DeepSpeedTransformerLayer takes only hidden_states and attention_mask. It has no head masks, "
                "cross-attention, cache, attention outputs or `grads`; DeepSpeed silently drops most of these."
            )
        x = hidden_states
        eps = self.config.layer_norm_eps
        if self.config.pre_layer_norm:
            attended = self._attend(kernels.layer_norm(x, self.norm_w, self.norm_b, eps), attention_mask)
            x = self._add(attended, self.attn_ob, x)
            x = self._add(self._feed_forward(kernels.layer_norm(x, self.attn_nw, self.attn_nb, eps)), self.output_b, x)
        else:
            x = self._add(self._attend(x, attention_mask), self.attn_ob, x)
            x = kernels.layer_norm(x, self.attn_nw, self.attn_nb, eps)
            x = kernels.layer_norm(self._add(self._feed_forward(x), self.output_b, x), self.norm_w, self.norm_b, eps)
        return (x,) if self.config.return_tuple else x

    def _attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        qkv = F.linear(x, self.attn_qkvw, self.attn_qkvb).unflatten(-1, (3, self.config.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        dropout = max(self.config.attn_dropout_ratio, 0) if self.training else 0.0
        context = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return F.linear(context.transpose(1, 2).flatten(2), self.attn_ow)

    def _feed_forward(self, x: Tensor) -> Tensor:
        inputs = (F.linear(x, self.inter_w), self.inter_b, self.output_w)
        if self.config.gelu_checkpoint:
            return checkpoint(_activate_and_project, *inputs, use_reentrant=False)
        return _activate_and_project(*inputs)

    def _add(self, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        dropout = max(self.config.hidden_dropout_ratio, 0)
        return kernels.bias_dropout_add(x, bias, residual, dropout, training=self.training)


def _activate_and_project(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    return F.linear(kernels.bias_gelu(x, bias, approximate="tanh"), weight)


def _weight_and_bias(*shape: int) -> tuple[nn.Parameter, nn.Parameter]:
    return nn.Parameter(torch.empty(shape)), nn.Parameter(torch.zeros(shape[0]))


def _check(config: DeepSpeedTransformerConfig, is_drawn: bool) -> None:
    if config.hidden_size <= 0 or config.heads <= 0 or config.hidden_size % config.heads:
        raise ConfigError(
            f"DeepSpeedTransformerConfig has hidden_size {config.hidden_size} and heads {config.heads}. "
            "Give both, with hidden_size a multiple of heads."
        )
    if is_drawn and config.initializer_range < 0:
        raise ConfigError("DeepSpeedTransformerConfig needs an initializer_range, such as 0.02, to draw the weights.")
    if is_drawn and config.adjust_init_range and config.local_rank == 0 and config.num_hidden_layers <= 0:
        raise ConfigError("adjust_init_range needs num_hidden_layers. Give it, or set adjust_init_range to False.")
