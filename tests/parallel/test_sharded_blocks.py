"""Automatic tensor parallelism shards the sequence between blocks, and the model computes the same function."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsbackend
from dsbackend import parallel
from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.device.current import default_generator
from dsbackend.parallel.tensor.auto.splitting import plan_model
from dsbackend.parallel.tensor.shards import local_shard
from dsbackend.patching.forwards import list_patches
from dsbackend.sharding.spec import spec_of
from tests.parallel.test_hugging_face import build
from tests.support.integration_ranks import run_client
from tests.support.parallel_jobs import VOCABULARY, config_for, sgd
from tests.support.ranks import DEVICE, run_on_ranks
from tests.support.strict import strict_transport

WIDTH = 8

# What a block computes, and whether it may run on a shard.
BLOCKS = {
    "pre-norm": (lambda b, x, scale: x + b.mlp(b.norm(x)), True),
    "post-norm": (lambda b, x, scale: b.norm(x + F.dropout(b.mlp(x), 0.0)), True),
    "a child that mixes tokens": (lambda b, x, scale: b.mlp(b.norm(x)) + b.mixer(x), True),
    "low rank": (lambda b, x, scale: x + b.mlp(b.norm(x)), True),
    "mixes tokens": (lambda b, x, scale: x.cumsum(1) + b.mlp(b.norm(x)), False),
    "mixes them for its layers": (lambda b, x, scale: x + b.mlp(b.norm(x).flip(1)), False),
    "only in eval": (lambda b, x, scale: (x if b.training else x.flip(1)) + b.mlp(b.norm(x)), False),
    "counts tokens": (lambda b, x, scale: x / x.shape[1] + b.mlp(b.norm(x)), False),
    "uses a replicated value": (lambda b, x, scale: x + scale * b.mlp(b.norm(x)), False),
    "reads a weight": (lambda b, x, scale: x * b.mlp.fc2.bias + b.mlp(b.norm(x)), False),
    "drops samples": (
        lambda b, x, scale: x + b.mlp(b.norm(x)) * (torch.rand(len(x), 1, 1, device=x.device) < 2),
        False,
    ),
}


class Mlp(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.fc1, self.fc2, self.dropout = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.fc2(self.fc1(x).tanh()))


class LowRank(nn.Module):
    """As in latent attention, its column layer does not read its input."""

    def __init__(self):
        super().__init__()
        self.compress, self.fc1, self.fc2 = nn.Linear(WIDTH, 3), nn.Linear(3, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return self.fc2(self.fc1(self.compress(x)).tanh())


class Mixer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.weight, self.dropout = nn.Parameter(torch.randn(WIDTH)), nn.Dropout(dropout)

    def forward(self, x):
        self.output = self.dropout(x.cumsum(1) * self.weight / 4)
        return self.output


class Block(nn.Module):
    def __init__(self, kind, dropout):
        super().__init__()
        self.kind, self.norm, self.mlp = kind, nn.LayerNorm(WIDTH), LowRank() if kind == "low rank" else Mlp(dropout)
        self.mixer = Mixer(dropout) if "child" in kind else None

    def forward(self, x, scale):
        return BLOCKS[self.kind][0](self, x, scale)


def add_to_first_token(block, x, scale):
    x = block(x, scale)
    x[:, 0] += scale
    return x


# How the model calls each block.
CALLS = {
    "plainly": lambda block, x, scale: block(x, scale),
    "by keyword": lambda block, x, scale: block(x=x, scale=scale),
    "with code between": lambda block, x, scale: block(x, scale).roll(1, 1) + x,
    "with a write between": add_to_first_token,
    "recomputed": lambda block, x, scale: checkpoint(block, x, scale, use_reentrant=False),
    "recomputed, reentrant": lambda block, x, scale: checkpoint(block, x, scale, use_reentrant=True),
}


class Model(nn.Module):
    def __init__(self, kinds, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.blocks = nn.ModuleList(Block(kind, dropout) for kind in kinds)

    def forward(self, x, how="plainly"):
        for block in self.blocks:
            x = CALLS[how](block, x, self.scale)
        return x


def test_only_blocks_that_treat_each_token_by_itself_are_sharded():
    plan = plan_model(Model(BLOCKS), TensorParallel(), 2, torch.device("cpu"))
    assert {each.block.kind: each.shards_sequence for each in plan.blocks} == {k: v for k, (_, v) in BLOCKS.items()}


def start(model, shards_sequence=True, **options):
    config = config_for(0, tensor_parallel={"autotp_size": dist.get_world_size(), **options})
    config["dsbackend"] = {"autotp_shards_sequence": shards_sequence}
    engine = dsbackend.initialize(model=model, config=config)[0]
    parallel.use_mpu(None)
    return engine


def assert_same_gradients(engine, plain, loss_of):
    losses = [loss_of(model) for model in (engine.module, plain)]
    torch.testing.assert_close(*losses)
    for loss in losses:
        loss.backward()
    for (name, param), wanted in zip(engine.module.named_parameters(), plain.parameters(), strict=True):
        assert (param.grad is None) == (wanted.grad is None), name
        if param.grad is not None:
            for axis in spec_of(param).partial_axes:
                engine.mesh[axis].all_reduce(param.grad, name).wait()
            own = local_shard(wanted.grad, spec_of(param), engine.mesh)
            torch.testing.assert_close({name: param.grad}, {name: own}, rtol=1e-4, atol=2e-5)
        param.grad = wanted.grad = None


def hidden(length):
    return (
        torch.linspace(-2, 9, 2 * length * WIDTH)
        .view(2, length, WIDTH)
        .sin()
        .to(DEVICE, torch.float64)
        .requires_grad_()
    )


def call_in_every_way(overlaps):
    engine, plain = start(Model(BLOCKS).double(), tp_overlap_comm=overlaps), Model(BLOCKS).to(DEVICE, torch.float64)
    with strict_transport():
        for how in CALLS:
            assert_same_gradients(
                engine, plain, lambda m, how=how: sum(m(hidden(n), how).sin().mean() for n in (9, 1, 4))
            )
        assert type(engine(hidden(4))) is torch.Tensor
        assert_same_gradients(engine, plain, lambda m: m.blocks[0](hidden(5), m.scale).sin().mean())
        assert_same_gradients(engine, plain, lambda m: m.blocks[0].mlp(m.blocks[0].norm(hidden(5))).sin().mean())

        def penalty(model, length):
            x = hidden(length)
            return torch.autograd.grad(model(x).sin().mean(), x, create_graph=True)[0].square().sum()

        assert_same_gradients(engine, plain, lambda model: penalty(model, 5) + penalty(model, 1))
        seen = []
        if dist.get_rank() == 0:
            engine.blocks[1].register_forward_pre_hook(lambda _m, args: seen.append(args[0].abs().shape), prepend=True)
            engine.blocks[3].mlp.register_forward_hook(lambda _m, _args, output: seen.append(output.shape))
        assert_same_gradients(engine, plain, lambda model: model(hidden(5)).sin().mean())
        assert seen == ([] if dist.get_rank() else [(2, 5, WIDTH)] * 2)
        for model in (engine.module, plain):
            model.blocks[1].norm.register_forward_hook(lambda _module, _inputs, output: output.flip(1))
            model.blocks[2].register_forward_pre_hook(lambda _module, args: (args[0].flip(1), args[1]))
        assert_same_gradients(engine, plain, lambda model: model(hidden(5)).sin().mean())


@pytest.mark.gpu
@pytest.mark.parametrize("overlaps", [False, True])
def test_any_length_any_call_and_any_hook_match_one_process(overlaps):
    run_on_ranks(call_in_every_way, overlaps)


def drop_out():
    model = start(Model(["pre-norm", "a child that mixes tokens"], dropout=0.5).double()).module
    torch.default_generator.manual_seed(dist.get_rank() if DEVICE == "cuda" else 0)  # Only the device's is shared.
    gradients = []
    for how in ("plainly", "recomputed", "recomputed, reentrant"):
        default_generator(model.scale.device).manual_seed(1)
        model(x := hidden(8), how).sin().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)
    masks = [(model.blocks[0](x, None) == x).tolist() for _ in range(2)]
    return masks, model.blocks[1].mixer.output.tolist(), torch.rand((), device=DEVICE).item()


@pytest.mark.gpu
def test_dropout_differs_by_token_and_agrees_on_what_is_replicated():
    first, second = run_on_ranks(drop_out)
    mask, next_mask = map(torch.tensor, first[0])

    assert first == second
    assert not torch.equal(*mask.chunk(2, 1))
    assert not torch.equal(mask, next_mask)


def read_a_norm_s_gradient(stage):
    model, plain = Model(["pre-norm"] * 2), Model(["pre-norm"] * 2)
    config = config_for(stage, gradient_accumulation_steps=1, tensor_parallel={"autotp_size": 2})
    engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config)[0]
    engine.backward(engine(hidden(5).float()).sin().sum())
    plain(hidden(5).float()).sin().sum().backward()
    param, wanted = model.blocks[0].norm.weight, plain.blocks[0].norm.weight.grad
    torch.testing.assert_close(dsbackend.utils.safe_get_full_grad(param), wanted)
    torch.testing.assert_close(param.grad.norm(), wanted.norm())
    parallel.use_mpu(None)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_norm_s_gradient_covers_all_tokens(stage):
    run_on_ranks(read_a_norm_s_gradient, stage)


class OwnCheckpoint(torch.autograd.Function):
    """As diffusion code writes it: the parameters' gradients come from `autograd.grad`, within backward."""

    @staticmethod
    def forward(ctx, run, *inputs):
        ctx.run, ctx.inputs = run, inputs
        return run(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        x = ctx.inputs[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.run(x), (x, *ctx.inputs[1:]), grad, allow_unused=True)


def take_gradients_from_autograd(stage):
    model, plain = Model(["pre-norm"] * 2), Model(["pre-norm"] * 2)
    mask = (torch.arange(WIDTH) % 2).to(DEVICE)
    for each in (model, plain):
        each.blocks[1].norm.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1) * mask)
    config = config_for(stage, gradient_accumulation_steps=1, tensor_parallel={"autotp_size": 2})
    engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config)[0]
    results = []
    for each, backward in ((model, engine.backward), (plain.to(DEVICE), torch.Tensor.backward)):
        params = [param for block in each.blocks for param in (block.norm.weight, block.mlp.fc2.bias)]
        found = [torch.autograd.grad(each(hidden(length).float()).sin().sum(), params) for length in (5, 1)]
        if dist.get_rank() == 0:
            params[1].register_hook(found.append)
        backward(each(hidden(5).float()).sin().sum())
        if stage < 3:
            backward(OwnCheckpoint.apply(each, hidden(6).float(), *params[:2]).sin().sum())
            found[3:] = []  # Within it a hook sees one rank's term.
        full_grad = dsbackend.utils.safe_get_full_grad if each is model else lambda param: param.grad
        results.append([*found, *map(full_grad, params)])
    torch.testing.assert_close(*results)
    parallel.use_mpu(None)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_so_it_does_for_autograd_grad_and_for_hooks(stage):
    run_on_ranks(take_gradients_from_autograd, stage)


def switch_modes_after_initialize(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    start(model)
    patches = list_patches(model)
    model.train().eval().train()
    model.reset_kernels()
    assert "model.layers.0.input_layernorm" in patches
    assert list_patches(model) == patches


def test_transformers_choice_of_kernels_keeps_a_norms_patched_forward(tmp_path):
    build("llama").save_pretrained(tmp_path)
    run_client(switch_modes_after_initialize, tmp_path)


def under_autocast():
    engine, plain = start(Model(["pre-norm"] * 2)), Model(["pre-norm"] * 2)
    results = []
    for model in (engine.module, plain):
        x = hidden(7).float()
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)
        results.append((output, *torch.autograd.grad(output.sin().sum(), x)))
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


def test_autocast_keeps_its_dtypes():
    run_on_ranks(under_autocast)


def token_ids(length):
    return torch.randint(2, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(length))


def saved_bytes(model):
    sizes = {}

    def count(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        output = model.model(token_ids(128))
    del output
    return sum(sizes.values())


def use_a_stock_model(family, lora):
    model, plain = build(family, lora), build(family, lora)
    plan = plan_model(model, TensorParallel(), 2, torch.device("cpu"))
    assert [each.why_not for each in plan.blocks] == [None, None]
    engine = start(model)
    if family == "llama" and not lora:
        assert saved_bytes(model) < 0.56 * saved_bytes(plain)
        assert saved_bytes(start(build(family), shards_sequence=False).module) > 0.7 * saved_bytes(plain)

    def loss_of(model, **options):
        outputs = [model(input_ids=token_ids(n), labels=token_ids(n), **options) for n in (7, 4)]
        return sum(each.loss + sum(x.sin().mean() for x in each.hidden_states or ()) for each in outputs)

    assert_same_gradients(engine, plain, loss_of)
    generated = [each.generate(input_ids=token_ids(5), max_new_tokens=3, use_cache=True) for each in (model, plain)]
    torch.testing.assert_close(*generated)
    assert_same_gradients(engine, plain, lambda model: loss_of(model, output_hidden_states=True))
    states = model(input_ids=token_ids(5), output_hidden_states=True).hidden_states
    assert {type(x) for x in states} == {torch.Tensor}
    for is_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        assert_same_gradients(engine, plain, loss_of)
    torch.testing.assert_close(loss_of(copy.deepcopy(model)), loss_of(plain))


@pytest.mark.parametrize(
    ("family", "lora"),
    [("llama", False), ("llama", True), ("mixtral", False)]
    + [pytest.param(family, False, marks=pytest.mark.slow) for family in ("gpt2", "olmo2", "gemma2", "gpt_neox")],
)
def test_a_stock_model_keeps_its_function(family, lora):
    run_client(use_a_stock_model, family, lora)
