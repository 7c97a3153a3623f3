"""Plain torch modules: what is the same computation is fused, whatever its names, and what only looks so is not."""

import copy
import inspect
import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as functional
from torch import nn

from dsbackend.fused import apply_fused_kernels
from dsbackend.fused.candidate import why_rejected
from dsbackend.fused.transform import plan_fusion


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.tiny = nn.Parameter(torch.randn(8)), 0.1

    def normalise(self, values):
        return values * torch.rsqrt(values.pow(2).mean(-1, keepdim=True) + self.tiny)

    def forward(self, values):
        """A docstring is no obstacle."""
        result = self.normalise(values.float()).type_as(values)
        return result * self.gain


class NormWithEpsOutside(Norm):
    def normalise(self, values):
        return values * (torch.rsqrt(values.pow(2).mean(-1, keepdim=True)) + self.tiny)


class NormWithABranch(Norm):
    def forward(self, values):
        if not self.training:
            return values
        return self.normalise(values.float()).type_as(values) * self.gain


class NormWithASideEffect(Norm):
    def forward(self, values):
        _ = values.clamp_(-1, 1)
        return self.normalise(values.float()).type_as(values) * self.gain


class DecoratedNorm(Norm):
    @torch.no_grad()
    def forward(self, values):
        return self.normalise(values.float()).type_as(values) * self.gain


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(8, 5), nn.Linear(5, 8), nn.Linear(8, 5)

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class GatedBy(Gated):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        gate = self.activation(self.w1(x))
        return self.w2(gate * self.w3(x))


def patched(module):
    module.forward = torch.tanh
    return module


RECOGNISED = {
    "own-norm": (Norm, {"rms_norm": 1}),
    "torch-rms-norm": (lambda: nn.RMSNorm(8, eps=0.1), {"rms_norm": 1}),
    "bare-layer-norm": (lambda: nn.LayerNorm(8, elementwise_affine=False), {"layer_norm": 1}),
    "swiglu": (Gated, {"swiglu": 1}),
    "geglu": (lambda: GatedBy(nn.GELU("tanh")), {"geglu": 1}),
    "geglu-function": (lambda: GatedBy(functional.gelu), {"geglu": 1}),
    "sequential": (lambda: nn.Sequential(nn.GELU(), nn.Linear(8, 5), nn.GELU("tanh"), nn.GELU()), {"bias_gelu": 1}),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), {"layer_norm": 2}),
}
LEFT_ALONE = {
    "eps-outside": NormWithEpsOutside,
    "branch": NormWithABranch,
    "side-effect": NormWithASideEffect,
    "decorated": DecoratedNorm,
    "subclass": lambda: ChannelsFirst(8),
    "two-dimensions": lambda: nn.LayerNorm((3, 8)),
    "patched": lambda: patched(nn.LayerNorm(8)),
    "relu": lambda: GatedBy(nn.ReLU()),
    "patched-activation": lambda: GatedBy(patched(nn.SiLU())),
    "no-source": lambda: type("Made", (nn.Module,), {"forward": eval("lambda self, x: x")})(),
}


@pytest.mark.parametrize(("build", "replaced"), RECOGNISED.values(), ids=RECOGNISED)
def test_recognised_modules_give_the_same_results(build, replaced):
    torch.manual_seed(0)
    plain, x = build(), torch.randn(2, 3, 8, requires_grad=True)
    fused, grad = copy.deepcopy(plain), torch.randn_like(plain(x))
    assert apply_fused_kernels(fused, True) == replaced
    results = [(m(x), torch.autograd.grad(m(x), [x, *m.parameters()], grad)) for m in (fused, plain)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("build", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_look_alikes_are_left_alone(build):
    assert apply_fused_kernels(build(), True) == {}


def test_a_convolution_stays_channels_last():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GELU())
    x = torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)
    expected = model(x)
    assert apply_fused_kernels(model, True) == {"bias_gelu": 1}
    torch.testing.assert_close(model(x), expected, check_stride=True)


def test_unusual_calls_go_to_the_modules_own_code():
    plain, x = Norm(), torch.randn(3, 8)
    fused = copy.deepcopy(plain)
    apply_fused_kernels(fused, True)
    assert torch.equal(fused(values=x), plain(values=x))
    torch.testing.assert_close(fused(x.bfloat16()), plain(x.bfloat16()), rtol=0, atol=0)  # The result is fp32.


@pytest.mark.parametrize(
    ("options", "shape", "labels"),
    [
        ({"label_smoothing": 0.2, "ignore_index": 1, "reduction": "none"}, (3, 4), [0, 1, 3]),
        ({"weight": torch.arange(4.0)}, (3, 4), [0, 1, 3]),
        ({}, (1, 4, 4), [[0, 1, 3, 2]]),
        ({}, (1, 2), [[0.25, 0.75]]),
    ],
    ids=["indices", "class-weights", "classes-first", "probabilities"],
)
def test_the_loss_module_in_all_its_forms(options, shape, labels):
    plain, fused = nn.CrossEntropyLoss(**options), nn.CrossEntropyLoss(**options)
    assert apply_fused_kernels(fused, True) == {"cross_entropy": 1}
    inputs = torch.randn(shape), torch.tensor(labels)
    torch.testing.assert_close(fused(*inputs), plain(*inputs))


def test_a_class_whose_file_was_edited_after_import_is_left_alone(tmp_path):
    path = tmp_path / "edited.py"
    source = "import torch\nfrom torch import nn\n" + inspect.getsource(Norm)
    path.write_text(source)
    running = {"__name__": __name__}
    exec(compile(source.replace("+ self.tiny", "+ self.tiny / 2"), str(path), "exec"), running)
    model = nn.Sequential(running["Norm"](), Norm())

    plan = plan_fusion(model, True)
    assert [module for module, _ in plan.accepted] == [model[1]]
    assert plan.rejected == [("0", "rms_norm", "its result differs from that of the module's own code")]


def test_the_check_runs_once_a_class_and_disturbs_nothing():
    with torch.device("meta"):
        model = nn.Sequential(*(Gated() for _ in range(3)), nn.LayerNorm(8), nn.LayerNorm(8, eps=0.1))
    calls = []
    model[3].register_forward_hook(lambda *_: calls.append("hook"))
    states = torch.get_rng_state().tolist(), random.getstate()

    with patch("dsbackend.fused.transform.why_rejected", wraps=why_rejected) as check:
        assert apply_fused_kernels(model, True) == {"layer_norm": 2, "swiglu": 3}
    assert (check.call_count, calls) == (3, [])
    assert states == (torch.get_rng_state().tolist(), random.getstate())
