"""`dsbackend.compile` gives all blocks one graph for all lengths."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dsbackend.activation_checkpointing.stash import Stashed
from dsbackend.blocks import compilation
from dsbackend.patching.forwards import list_patches
from tests.blocks.jobs import (
    FP8,
    FP8_ERROR,
    build,
    error_of_update,
    gradients,
    logged_warnings,
    loss_of,
    start,
    tokens,
    train,
    transformed,
)
from tests.support.ranks import DEVICE, run_on_ranks

slow = pytest.mark.slow
LENGTHS = [16, 16, 9, 32, 13, 24]
EVEN_LENGTHS = [16, 16, 10, 32, 14, 24]  # Those that tensor parallelism must pad take one more graph.
TENSOR_PARALLEL = {"tensor_parallel": {"autotp_size": 2}}


@contextmanager
def counted_graphs(backend):
    """Yields, for each graph that is compiled within it, how often the graph has run."""
    torch.compiler.reset()
    compilation._broken_up.clear()
    compilation._compiled_call.cache_clear()
    runs = []

    def counting(graph, inputs):
        compiled, index = torch._dynamo.lookup_backend(backend)(graph, inputs), len(runs)
        runs.append(0)

        def run(*args):
            runs[index] += 1
            return compiled(*args)

        return run

    with mock.patch("torch.compile", partial(torch.compile, backend=counting)):
        yield runs
    compilation._compiled_call.cache_clear()


def train_compiled(stage, backend, lora=False, sections=None, lengths=LENGTHS, **options):
    engine = start(build(lora=lora), stage, sections, compile=True, **options)
    with counted_graphs(backend) as runs, logged_warnings() as warnings:
        losses = train(engine, lengths)
    assert not warnings
    return losses, runs, train(start(build(lora=lora), stage, sections), lengths)


@pytest.mark.parametrize(
    ("stage", "backend", "options"),
    [
        (0, "eager", {"fused_kernels": ["rms_norm", "swiglu", "rotary"]}),
        pytest.param(1, "aot_eager", {"recompute": "full", "recompute_offload": True}, marks=slow),
        pytest.param(2, "aot_eager", {"sections": FP8}, marks=slow),
        pytest.param(
            2, "aot_eager", {"sections": TENSOR_PARALLEL, "recompute": "selective", "lengths": EVEN_LENGTHS}, marks=slow
        ),
        pytest.param(3, "aot_eager", {"sections": FP8, "recompute": "selective", "fused_kernels": True}, marks=slow),
        pytest.param(3, "inductor", {"recompute": "selective", "recompute_offload": True}, marks=slow),
    ],
)
def test_blocks_share_one_graph_for_all_lengths(stage, backend, options):
    for losses, runs, wanted in run_on_ranks(train_compiled, stage, backend, **options):
        assert runs == [6 * 3]
        torch.testing.assert_close(losses, wanted, rtol=1e-4, atol=0)


@slow
def test_everything_together_with_lora():
    options = {"sections": FP8, "recompute": "selective", "recompute_offload": True, "fused_kernels": True}
    for losses, runs, wanted in run_on_ranks(train_compiled, 3, "eager", lora=True, lengths=[9, 16], **options):
        assert runs == [2 * 3]
        torch.testing.assert_close(losses, wanted, rtol=1e-4, atol=0)


@slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("mode", ["none", "selective"])
def test_with_transformers_checkpointing_and_dropout(family, mode):
    model = transformed(build(family), compile=True, recompute=mode)
    model.gradient_checkpointing_enable()
    with counted_graphs("aot_eager") as runs, logged_warnings() as warnings:
        got = gradients(model)
    assert not warnings
    assert len(runs) == 1
    torch.testing.assert_close(got, gradients(build(family)))


@slow
@pytest.mark.parametrize("mode", ["none", "selective", "transformers"])
def test_a_block_of_experts_is_one_graph_and_its_outputs_are_collected(mode):
    def run(model):
        outputs = [model(ids, labels=ids, output_hidden_states=True) for ids in (tokens(9), tokens(16))]
        assert [(len(output.router_logits), len(output.hidden_states)) for output in outputs] == [(3, 4)] * 2
        return sum(output.loss + output.hidden_states[1].square().mean() for output in outputs)

    model, plain = (build("mixtral", output_router_logits=True, router_aux_loss_coef=1.0) for _ in range(2))
    if mode == "transformers":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    transformed(model, compile=True, recompute="selective" if mode == "selective" else "none")
    with counted_graphs("aot_eager") as runs, logged_warnings() as warnings:
        torch.testing.assert_close(gradients(model, run), gradients(plain, run))
    assert not warnings
    assert runs[0] == 2 * 3


class Block(nn.Module):
    def __init__(self, reads_value=False):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.reads_value = reads_value

    def forward(self, x):
        x = self.linear(x).tanh()
        return x.cos() if self.reads_value and x.sum() > 0 else x.sin()


def compiled_and_plain(**options):
    models = []
    for is_compiled in (True, False):
        torch.manual_seed(0)
        models.append(transformed(nn.Sequential(Block(**options), Block(**options)), compile=is_compiled))
    return models


def test_a_block_that_fits_no_graph_is_compiled_in_pieces_with_a_warning():
    model, plain = compiled_and_plain(reads_value=True)
    with counted_graphs("eager") as runs, logged_warnings() as warnings:
        torch.testing.assert_close(model(torch.ones(4)), plain(torch.ones(4)))
    assert len(runs) > 1
    assert [warning.split(",")[0] for warning in warnings] == ["Block is compiled in pieces"]


@torch.library.custom_op("tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)
double.register_autograd(lambda _, grad: 2 * grad if grad.count_nonzero().item() > 0 else grad)


class Doubling(Block):
    def forward(self, x):
        return double(super().forward(x))


@slow
def test_a_block_whose_backward_reads_values_is_left_to_pieces():
    model = nn.Sequential(Doubling(), Doubling())
    wanted = gradients(model, lambda model: model(torch.ones(4)).sum())
    with counted_graphs("aot_eager"), logged_warnings() as warnings:
        got = gradients(transformed(model, compile=True), lambda model: model(torch.ones(4)).sum())
    torch.testing.assert_close(got, wanted)
    assert "compiled in pieces" in warnings[0]


def test_a_hook_that_is_added_later_to_one_block_runs():
    models = compiled_and_plain()
    with counted_graphs("eager"):
        models[0](torch.ones(4))
        for model in models:
            model[1].linear.register_forward_hook(lambda _module, _inputs, output: 2 * output)
        torch.testing.assert_close(*(model(torch.ones(4)) for model in models))


@slow
def test_a_checkpoint_of_the_users_recomputes_with_the_graph_that_it_first_ran():
    def two_lengths(model):
        return sum(checkpoint(model, torch.ones(length, 4), use_reentrant=False).sum() for length in (2, 3))

    with counted_graphs("aot_eager"):
        torch.testing.assert_close(*(gradients(model, two_lengths) for model in compiled_and_plain()))


@slow
@pytest.mark.parametrize("mode", ["selective", "full"])
def test_the_inputs_that_a_graph_saves_are_offloaded(mode):
    model = transformed(build(), compile=True, recompute=mode, recompute_offload=True)
    with counted_graphs("aot_eager_decomp_partition"), mock.patch.object(Stashed, "move_to_host") as move:
        torch.testing.assert_close(gradients(model), gradients(build()))
    assert move.call_count == 3


def test_blocks_that_fill_a_cache_run_uncompiled():
    model = transformed(build(), compile=True)
    with counted_graphs("eager") as runs, logged_warnings() as warnings:
        loss = loss_of(model, tokens(), use_cache=True)
    assert not runs
    assert "key-value cache" in warnings[0]
    assert loss == loss_of(build(), tokens())


def test_all_fused_kernels_leave_compiled_blocks_to_the_compiler():
    patches = list_patches(transformed(build(), compile=True, fused_kernels=True))
    assert [name for name, owners in patches.items() if "fused kernels" in owners] == ["", "model.norm"]


def train_in_bf16():
    make_model = partial(build, hidden_size=128, intermediate_size=256, num_hidden_layers=2, initializer_range=0.02)
    options = {"compile": True, "fused_kernels": True, "recompute": "selective", "recompute_offload": True}
    engine = start(make_model(), 3, {"bf16": {"enabled": True}, **FP8}, **options)
    with counted_graphs("inductor" if DEVICE == "cuda" else "eager") as runs:
        return error_of_update(engine, make_model, [16, 9, 32] if DEVICE == "cuda" else [9]), runs


@pytest.mark.gpu
@pytest.mark.not_on_standin("It cannot run torch.compile.")
def test_everything_together_trains_like_fp32():
    ((error, runs),) = run_on_ranks(train_in_bf16, world=1)
    assert runs == ([6] if DEVICE == "cuda" else [2])
    assert error < FP8_ERROR
