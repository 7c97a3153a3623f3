"""Recomputation, compiling and FP8 with pipelines, experts, divided sequences and other model families."""

import pytest
import torch

import dsbackend
from dsbackend.pipe import from_causal_lm
from tests.blocks.jobs import FP8, build, gradients, logged_warnings, start, tokens, train, transformed
from tests.blocks.test_compilation import counted_graphs
from tests.support import parallel_jobs
from tests.support.families import padded_batch, tiny_model
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.slow

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "gemma4_text": ALTERNATING | {"num_kv_shared_layers": 2},  # Layers pass keys on through a dict.
    **{family: {} for family in ["qwen3", "phi3", "gpt_neox", "gpt_oss", "deepseek_v3", "qwen3_next"]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_selective_recomputation_changes_no_familys_gradients(family):
    def run(model):
        inputs, labels = padded_batch(0)
        return model(**inputs, labels=labels).loss

    model, plain = (tiny_model(family, **FAMILIES[family]) for _ in range(2))
    torch.testing.assert_close(gradients(transformed(model, recompute="selective"), run), gradients(plain, run))


def train_pipeline(schedule, sections, **options):
    module = from_causal_lm(tiny_model("llama"), num_stages=2)
    config = parallel_jobs.config_for(1, dsbackend={"pipeline_schedule": schedule, **options}, **sections)
    engine = dsbackend.initialize(model=module, optimizer=parallel_jobs.sgd(module), config=config)[0]
    with counted_graphs("aot_eager") as runs:
        losses = [engine.train_batch(padded_batch(seed) for seed in range(2)).item() for _ in range(2)]
    return losses, sum(runs)


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        ("zero_bubble", {"recompute": "selective", "recompute_offload": True}),
        ("1f1b", {"recompute": "full", "compile": True}),
    ],
)
def test_a_pipeline_with_fp8_trains_as_without_them(schedule, options):
    (got, num_runs), _ = run_on_ranks(train_pipeline, schedule, FP8, **options)
    wanted, exact = (run_on_ranks(train_pipeline, "gpipe", sections)[0][0] for sections in (FP8, {}))
    assert got == pytest.approx(wanted, rel=1e-4)
    assert got != exact
    assert bool(num_runs) == ("compile" in options)


def train_with(family, sections, **options):
    with counted_graphs("aot_eager") as runs, logged_warnings():
        return train(start(build(family), 3, sections, **options), [8] * 2), sum(runs)


@pytest.mark.parametrize(
    ("family", "sections", "options"),
    [
        ("mixtral", {"expert_parallel": {"enabled": True, "autoep_size": 2}, **FP8}, {"recompute": "selective"}),
        ("mixtral", {"expert_parallel": {"enabled": True, "autoep_size": 2}}, {"recompute": "full", "compile": True}),
    ],
)
def test_collectives_within_a_block_are_recomputed(family, sections, options):
    got, num_runs = run_on_ranks(train_with, family, sections, **options)[0]
    assert got == pytest.approx(run_on_ranks(train_with, family, sections)[0][0], rel=1e-5)
    assert bool(num_runs) == ("compile" in options)


def norm_on_a_divided_sequence(ring_size, **options):
    engine = start(build(num_key_value_heads=2), 3, {"sequence_parallel_size": 2}, ring_size=ring_size, **options)
    ids, positions = (
        each.chunk(2, 1)[torch.distributed.get_rank()] for each in (tokens(8), torch.arange(8).expand(2, 8))
    )
    engine.backward(engine(input_ids=ids, position_ids=positions).logits.square().mean())
    engine.step()
    dsbackend.parallel.use_mpu(None)
    return float(engine.get_global_grad_norm())


@pytest.mark.parametrize("ring_size", [1, 2])
def test_attention_over_a_divided_sequence_is_recomputed(ring_size):
    got = run_on_ranks(norm_on_a_divided_sequence, ring_size, recompute="selective")
    assert got == pytest.approx(run_on_ranks(norm_on_a_divided_sequence, ring_size), rel=1e-6)
    assert got[0] > 0
