"""Each tensor has the precision that the model asked for, and no sum of gradients loses any."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import dsbackend
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.utils import safe_get_full_fp32_param
from tests.support.jobs import Job, distance, whole_weights, with_dsbackend, with_plain_torch
from tests.support.ranks import DEVICE, run_on_ranks

pytestmark = pytest.mark.gpu

BF16 = {"bf16": {"enabled": True}}
WIDTH = 8


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.5)


def mse(model, step, slot):
    x, y = torch.randn(2, 16, WIDTH, generator=torch.Generator().manual_seed(100 * step + slot)).to(DEVICE)
    return nn.functional.mse_loss(model(x.bfloat16()).float(), y)


def start(model, stage, **extra):
    return Job(model=lambda: model, optimizer=sgd, **extra).start(stage)


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(16))

    def forward(self, factor):
        return self.weight.float().sum() * factor


TERMS = [1.0] + [2.0**-9] * 63  # In bf16, each small one alone would vanish beside the first.


def add_small_terms(stage, way):
    model = Sum()
    if way == "pipeline":
        piped = dsbackend.PipelineModule([model], num_stages=1, loss_fn=lambda y, _: y.sum())
        engine = start(piped, stage, accumulation=len(TERMS), extra=BF16)
        engine.train_batch((torch.tensor([term * len(TERMS)]),) * 2 for term in TERMS)
    elif way == "counted":
        engine = start(model, stage, accumulation=len(TERMS), extra=BF16)
        for term in TERMS:
            engine.backward(engine(term * len(TERMS)))
            assert stage > 1 or engine.is_gradient_accumulation_boundary() or model.weight.grad is not None
            engine.step()
    else:  # As Fabric accumulates: the engine takes every backward for the last.
        engine = start(model, stage, extra=BF16)
        for term in TERMS:
            engine.backward(engine(term))
        engine.step()
    return safe_get_full_fp32_param(model.weight).cpu()


@pytest.mark.parametrize("way", ["counted", "uncounted", "pipeline"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_small_gradients_after_a_large_one_still_count(stage, way):
    for weight in run_on_ranks(add_small_terms, stage, way):
        # The sum is rounded to bf16 once, on its way to the other ranks.
        torch.testing.assert_close(weight, torch.full((16,), -0.5 * sum(TERMS)), rtol=2**-8, atol=0)


def with_norm(kind):
    torch.manual_seed(0)
    first = nn.Linear(WIDTH, WIDTH)
    middle = nn.BatchNorm1d(WIDTH) if kind == "batch" else nn.Tanh()
    if kind != "batch":
        {"spectral": parametrizations.spectral_norm, "old spectral": nn.utils.spectral_norm}[kind](first)
    return nn.Sequential(first, middle, nn.Linear(WIDTH, WIDTH))


def train_with_norm(kind, stage):
    job = Job(model=lambda: with_norm(kind), optimizer=sgd, loss=mse, steps=3, extra=BF16)
    got, want = with_dsbackend(job, stage), with_plain_torch(job, 1, torch.bfloat16)
    before = with_plain_torch(job, 1, torch.bfloat16, steps=iter(()))
    return distance(got, want) / distance(before, want)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("kind", ["batch", "spectral", "old spectral"])
def test_norms_with_buffers_train_in_16_bits(kind, stage):
    assert run_on_ranks(train_with_norm, kind, stage, world=1)[0] < 0.05  # bf16 rounds both runs.


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        rates = torch.tensor([10_000 ** (-i / WIDTH) for i in range(WIDTH)])
        self.register_buffer("table", (torch.ones(4096, 1).cumsum(0) * rates).sin())
        self.norm, self.linear = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.linear(x + self.table[: len(x)])


def build_under_init_and_clash():
    with dsbackend.zero.Init(dtype=torch.bfloat16):
        model = Positions()
    torch.testing.assert_close(model.table.cpu(), Positions().table, atol=1e-3, rtol=0)  # A GPU's sine differs.
    assert (model.linear.weight.dtype, model.norm.weight.dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(UsageError, match=r"buffers keep float32.*: table, norm.running_mean.*buffer_dtype"):
        mse(start(model, 3, extra=BF16), 0, 0)
    assert math.isfinite(mse(start(model, 3, extra=BF16 | {"data_types": {"buffer_dtype": "bf16"}}), 0, 0).item())


def test_constants_keep_fp32_under_init_and_a_clash_names_the_buffer():
    run_on_ranks(build_under_init_and_clash)


def fail_for_another_reason():
    with pytest.raises(RuntimeError, match="must match the size") as caught:
        start(Positions(), 0, extra=BF16)(torch.zeros(2, 3, device=DEVICE))
    assert not isinstance(caught.value, UsageError)


def test_other_errors_are_not_blamed_on_buffers():
    run_on_ranks(fail_for_another_reason, world=1)


class Routed(nn.Module):
    _keep_in_fp32_modules_strict = ("router",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.router(self.body(x).float())


def train_router(stage, zero):
    engine = start(Routed(), stage, zero=zero, extra=BF16)
    assert torch.equal(whole_weights(engine.module)["router.weight"], Routed().router.weight)
    engine.backward(mse(engine, 0, 0))
    engine.step()
    return engine.module.body.weight.dtype, engine.module.router.weight.dtype


@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (1, {}), (2, {}), (3, {"offload_param": {"device": "cpu"}})])
def test_modules_that_need_fp32_keep_it_at_every_stage(stage, zero):
    assert run_on_ranks(train_router, stage, zero)[0] == (torch.bfloat16, torch.float32)


class LoraLayer(nn.Module):
    """PEFT's layer in brief. tests/integrations has the real one."""

    __module__ = "peft.tuners.lora"

    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.base(x) + self.adapter(x.to(self.adapter.weight.dtype)).to(x.dtype)


def add_to_a_sharded_base():
    with dsbackend.zero.Init(dtype=torch.bfloat16):
        base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    model = nn.Sequential(LoraLayer(base), nn.Linear(WIDTH, WIDTH))
    engine = start(model, 3, extra=BF16)
    engine.backward(mse(engine, 0, 0))
    engine.step()
    return [layer.weight.dtype for layer in (base, model[0].adapter, model[1])]


def test_adapters_on_a_base_from_init_keep_fp32_and_a_new_head_is_cast():
    assert run_on_ranks(add_to_a_sharded_base)[0] == [torch.bfloat16, torch.float32, torch.bfloat16]


def pass_inputs_by_keyword():
    engine = start(nn.Linear(WIDTH, WIDTH), 2, extra={"fp16": {"enabled": True, "auto_cast": True}})
    x = torch.randn(2, WIDTH, device=DEVICE)
    assert torch.equal(engine(input=x), engine(x.half()))


def test_auto_cast_reaches_keyword_inputs():
    run_on_ranks(pass_inputs_by_keyword, world=1)


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cls(result) if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default) else result


def wrap_a_weight(stage):
    def make(requires_grad):
        model = with_norm("batch")
        model[0].weight = nn.Parameter(Wrapped(model[0].weight.detach()), requires_grad)
        return model

    with pytest.raises(UnsupportedError, match=r"'0.weight' is a Wrapped, a tensor subclass"):
        start(make(True), stage)
    x, plain = torch.randn(4, WIDTH), with_norm("batch")
    torch.testing.assert_close(start(make(False), stage)(x.to(DEVICE)).cpu(), plain(x))


@pytest.mark.parametrize("stage", [0, 3])
def test_a_wrapper_subclass_is_refused_if_trained_and_left_whole_if_frozen(stage):
    run_on_ranks(wrap_a_weight, stage)
