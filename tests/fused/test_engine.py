"""The kernels switched on by the config, at every ZeRO stage and under `engine.compile`, against plain torch."""

import functools

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.patching.forwards import list_patches
from tests.fused.tiny_models import batch, tiny_model
from tests.support.logs import captured_log
from tests.support.ranks import DEVICE, Ranks, run_on_ranks

STEPS, WORLD = 2, 2
NO_DROPOUT = dict.fromkeys(
    ["resid_pdrop", "embd_pdrop", "attn_pdrop", "hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0
)


def loss_of(output, reads_logits):
    return output.loss + output.logits.square().mean() if reads_logits else output.loss


@functools.cache
def train_with_plain_torch(family, reads_logits=False):
    model = tiny_model(family, **NO_DROPOUT)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in range(WORLD):
            (loss_of(model(**batch(WORLD * step + rank)), reads_logits) / WORLD).backward()
        optimizer.step()
    return {name: param.detach() for name, param in model.named_parameters()}


def train_with_kernels(family, stage, reads_logits=False, backend=None):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0},
        "dsbackend": {"fused_kernels": True},
    }
    model = tiny_model(family, use_cache=False, **NO_DROPOUT)
    engine, *_ = dsbackend.initialize(model=model, model_parameters=model.parameters(), config=config)
    assert ["fused kernels"] in list_patches(model).values()
    graphs = []
    if backend is not None:
        torch.compiler.reset()
        compile_graph = torch._dynamo.lookup_backend(backend)
        engine.compile(lambda graph, inputs: graphs.append(graph.print_readable(False)) or compile_graph(graph, inputs))
    for step in range(STEPS):
        engine.backward(loss_of(engine(**batch(WORLD * step + dist.get_rank(), DEVICE)), reads_logits))
        engine.step()
    with dsbackend.zero.GatheredParameters(list(model.parameters())):
        weights = {name: param.detach().cpu().clone() for name, param in model.named_parameters()}
    engine.destroy()
    return weights, "".join(graphs)


def assert_matches_plain_torch(results, family, reads_logits=False):
    for weights, _ in results:
        torch.testing.assert_close(weights, train_with_plain_torch(family, reads_logits), rtol=1e-5, atol=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "stage"), [("llama", 0), ("llama", 1), ("gemma", 2), ("llama", 3), ("gpt2", 3), ("bert", 3)]
)
def test_training_matches_plain_torch(family, stage):
    assert_matches_plain_torch(run_on_ranks(train_with_kernels, family, stage), family)


def start_up_log(selection):
    config = {"train_micro_batch_size_per_gpu": 2, "log_level": "info", "dsbackend": {"fused_kernels": selection}}
    with captured_log() as log:
        dsbackend.initialize(model=tiny_model("llama"), config=config)[0].destroy()
    return "\n".join(log)


@pytest.mark.parametrize(
    ("selection", "line"), [(["swiglu", "rms_norm"], "rms_norm x5, swiglu x2"), (["geglu"], "no module of this model")]
)
def test_the_start_up_summary_lists_what_was_replaced(selection, line):
    assert f"fused kernels: {line}" in run_on_ranks(start_up_log, selection)[0]


def test_logits_can_join_the_loss_when_the_head_is_sharded():
    assert_matches_plain_torch(run_on_ranks(train_with_kernels, "llama", 3, reads_logits=True), "llama", True)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "backend"), [(0, "aot_eager"), (1, "aot_eager"), (2, "inductor"), (3, "aot_eager")])
def test_compiled_training_matches_plain_torch(stage, backend):
    with Ranks(WORLD, timeout=300) as ranks:
        results = ranks.run(train_with_kernels, "llama", stage, backend=backend, deadline=600)
    assert_matches_plain_torch(results, "llama")
    for operator in ("norm_forward", "activation_forward", "rotary", "linear_cross_entropy"):
        assert f"dsbackend.{operator}" in results[0][1]
