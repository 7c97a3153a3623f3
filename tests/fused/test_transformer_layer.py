"""DeepSpeedTransformerLayer against torch's encoder layer, and DeepSpeed's module paths for it and the op builders."""

import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dsbackend
from dsbackend import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from dsbackend.errors import ConfigError, UnsupportedError
from tests.support.ranks import Ranks

SETTINGS = {"hidden_size": 12, "heads": 3, "initializer_range": 0.02, "num_hidden_layers": 8}
TORCH_NAMES = {
    "attn_qkv": "self_attn.in_proj_",
    "attn_o": "self_attn.out_proj.",
    "inter_": "linear1.",
    "output_": "linear2.",
}


@pytest.mark.parametrize(("pre_layer_norm", "gelu_checkpoint"), [(True, False), (False, True)])
def test_it_matches_torchs_encoder_layer(pre_layer_norm, gelu_checkpoint):
    torch.manual_seed(0)
    config = DeepSpeedTransformerConfig(pre_layer_norm=pre_layer_norm, gelu_checkpoint=gelu_checkpoint, **SETTINGS)
    ours, gelu = DeepSpeedTransformerLayer(config), partial(F.gelu, approximate="tanh")
    theirs = nn.TransformerEncoderLayer(12, 3, 48, 0.0, gelu, 1e-12, batch_first=True, norm_first=pre_layer_norm)
    # In DeepSpeed's pre-norm layer, the norm that is named for attention comes after it.
    norms = {"norm_": "norm1.", "attn_n": "norm2."} if pre_layer_norm else {"attn_n": "norm1.", "norm_": "norm2."}
    twins = []
    for name, param in ours.named_parameters():
        twins.append(theirs.get_parameter((TORCH_NAMES | norms)[name[:-1]] + ("weight" if name[-1] == "w" else "bias")))
        twins[-1].data = param.data.normal_(std=0.3).clone()

    x, mask = torch.randn(2, 5, 12, requires_grad=True), torch.tensor([[0.0] * 5, [0, 0, 0, -1e4, -1e4]])
    y, expected, grad = ours(x, mask[:, None, None]), theirs(x, src_key_padding_mask=mask), torch.randn_like(x)
    torch.testing.assert_close(y, expected)
    grads = torch.autograd.grad(y, [x, *ours.parameters()], grad)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, [x, *twins], grad))


@pytest.mark.parametrize("dropout", ["attn_dropout_ratio", "hidden_dropout_ratio"])
def test_dropout_acts_only_in_training(dropout):
    layer = DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(return_tuple=True, **SETTINGS, **{dropout: 0.5}))
    x = torch.randn(1, 4, 12)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert torch.equal(layer.eval()(x)[0], layer(x)[0])


def test_given_weights_are_used():
    shapes = [(12, 12)] * 4 + [(12,), (48, 12), (12, 48), (12,)]
    weights, biases = [nn.Parameter(torch.randn(s)) for s in shapes], [torch.randn(s[0]) for s in shapes]
    layer = DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(**SETTINGS), weights, biases)
    assert torch.equal(layer.attn_qkvw, torch.cat(weights[:3]))
    assert layer.inter_w is weights[5]
    assert torch.equal(layer.norm_b, biases[7])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_config_from_a_file(encoding, tmp_path):
    (tmp_path / "layer.json").write_text(json.dumps(SETTINGS), encoding)
    assert DeepSpeedTransformerConfig.from_json_file(tmp_path / "layer.json").intermediate_size == 48


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ConfigError, match="hidden_size 12 and heads 5"):
        DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(**SETTINGS | {"heads": 5}))
    with pytest.raises(UnsupportedError, match="cross-attention"):
        DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(**SETTINGS))(torch.ones(1, 2, 12), encoder_hidden_states=1)


def test_it_is_in_ops_without_the_redirect_too():
    assert dsbackend.ops.transformer.DeepSpeedTransformerLayer is dsbackend.DeepSpeedTransformerLayer
    assert dsbackend.ops.DeepSpeedTransformerConfig is dsbackend.DeepSpeedTransformerConfig


def use_deepspeeds_paths():
    dsbackend.install()
    import deepspeed
    from deepspeed.ops import op_builder

    assert deepspeed.DeepSpeedTransformerLayer is deepspeed.ops.transformer.DeepSpeedTransformerLayer
    assert deepspeed.ops.DeepSpeedTransformerLayer is deepspeed.DeepSpeedTransformerLayer
    assert op_builder.CPUAdamBuilder().is_compatible()
    assert deepspeed.ops.__compatible_ops__["cpu_adam"] and not deepspeed.ops.__compatible_ops__["gds"]
    with pytest.raises(UnsupportedError, match=r"adam_update.*DeepSpeedCPUAdam"):
        op_builder.CPUAdamBuilder().load().adam_update()
    assert not op_builder.ALL_OPS["transformer_inference"].is_compatible()
    with pytest.raises(UnsupportedError, match="transformer_inference"):
        op_builder.InferenceBuilder().load()
    return op_builder.UtilsBuilder().load().flatten([torch.ones(1, 2), torch.zeros(1)]).tolist()


def test_deepspeeds_paths_and_builders():
    with Ranks(1, timeout=None) as ranks:
        assert ranks.run(use_deepspeeds_paths) == [[1, 1, 0]]
