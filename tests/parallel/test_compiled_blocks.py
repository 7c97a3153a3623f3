"""`block.compile(fullgraph=True)` gives one graph a block under tensor parallelism and with fused kernels."""

import pytest
import torch

import dsbackend
from dsbackend import parallel
from tests.parallel.test_hugging_face import build, causal_loss
from tests.support import parallel_jobs as jobs
from tests.support.integration_ranks import run_client
from tests.support.parallel_jobs import Job, assert_same
from tests.support.ranks import run_on_ranks

KINDS = {
    "automatic": {"automatic": 2},
    "layers": {"tensor": 2},
    "layers, split norms": {"tensor": 2, "splits_norms": True},
    "sequence": {"sequence": 2},
}
STEPS = 2


def train_compiled(engine, blocks, loss_of, backend):
    """Returns the outcome, and the code of the one graph that all blocks ran."""
    torch.compiler.reset()
    graphs, runs = [], []

    def counting(graph, inputs):
        graphs.append(graph.code)
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        return lambda *args: runs.append(None) or compiled(*args)

    for block in blocks:
        block.compile(fullgraph=True, backend=counting)
    try:
        outcome = jobs.train_engine(engine, loss_of, range(STEPS))
    finally:
        parallel.use_mpu(None)
    assert len(runs) == STEPS * jobs.ACCUMULATION * len(blocks)
    (code,) = graphs
    return outcome, code


def train_job(job, backend):
    engine = jobs.make_engine(job)
    return train_compiled(engine, engine.module.blocks, jobs.own_loss, backend)


def kinds_and_stages():
    """`make test` runs both forms of tensor parallelism at every stage, and traces the backward of each kind once."""
    for kind in KINDS:
        for stage in range(4):
            marks = () if stage == 3 or kind in ("automatic", "layers") else pytest.mark.slow
            yield pytest.param(kind, stage, "aot_eager" if stage == 3 else "eager", marks=marks)
        yield pytest.param(kind, 3, "inductor", marks=pytest.mark.slow)


@pytest.mark.parametrize(("kind", "stage", "backend"), list(kinds_and_stages()))
def test_each_parallel_block_is_one_graph(kind, stage, backend):
    job = Job(stage=stage, steps=STEPS, **KINDS[kind])
    outcomes, codes = zip(*run_on_ranks(train_job, job, backend), strict=True)

    assert_same(outcomes, jobs.expected(job, 1))
    if kind == "automatic":  # Queries, keys and values share one all-gather of the sequence.
        assert codes[0].count("'all_gather', 'reduce_scatter'") == 2


def compile_dropout(family, lora):
    from peft import LoraConfig, get_peft_model

    torch.compiler.reset()
    rates = {"attention_dropout": 0.3} if family == "llama" else {"resid_pdrop": 0.3, "attn_pdrop": 0.3}
    model = build(family, **rates)
    blocks = model.model.layers if family == "llama" else model.transformer.h
    if lora:
        model = get_peft_model(
            model, LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
        )
    dsbackend.initialize(model=model, config=jobs.config_for(0, tensor_parallel={"autotp_size": 2}))
    parallel.use_mpu(None)

    def logits():
        torch.manual_seed(0)
        return model(torch.arange(2, 9)[None]).logits.detach()

    eager = logits()
    for block in blocks:
        block.compile(fullgraph=True, backend="eager")
    return eager, logits()


@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("gpt2", False)])
def test_a_block_with_dropout_is_one_graph(family, lora):
    first, second = run_client(compile_dropout, family, lora)
    torch.testing.assert_close([first[1], *second], [first[0]] * 3)


def compile_the_loss():
    torch.compiler.reset()
    rank = parallel.initialize_model_parallel(2).get_tensor_model_parallel_rank()
    logits, labels = torch.linspace(0, 40, 28).sin().view(4, 7).requires_grad_(), torch.tensor([6, -100, 0, 3])
    loss = torch.compile(parallel.vocab_parallel_cross_entropy, fullgraph=True, backend="aot_eager")
    found = loss(logits.tensor_split(2, 1)[rank], labels, vocab_size=7, label_smoothing=0.1)
    wanted = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each, logits)[0].tensor_split(2, 1)[rank]) for each in (found, wanted)]
    )
    parallel.use_mpu(None)


def test_the_vocabulary_parallel_loss_is_one_graph():
    run_on_ranks(compile_the_loss)


def train_llama(stage, degree):
    model = build("llama")
    config = jobs.config_for(stage, tensor_parallel={"autotp_size": degree}, dsbackend={"fused_kernels": True})
    engine = dsbackend.initialize(model=model, optimizer=jobs.sgd(model), config=config)[0]
    outcome, code = train_compiled(engine, model.model.layers, causal_loss, "eager")
    return outcome, code, jobs.train_plain(build("llama"), causal_loss, 2 // degree, STEPS)


@pytest.mark.parametrize(("stage", "degree"), [(0, 2), (1, 1), (2, 1), (3, 2)])
def test_a_llama_layer_with_fused_kernels_is_one_graph(stage, degree):
    outcomes, codes, wanted = zip(*run_client(train_llama, stage, degree), strict=True)

    assert_same(outcomes, wanted[0])
    assert "autograd_function_apply" in codes[0]  # The kernels.
    assert ("dsbackend.collective" in codes[0]) == (degree > 1)
