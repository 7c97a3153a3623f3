"""A step on the stand-in GPU beside FSDP2's, on a Llama of 16 blocks. `benchmarks.counts` prints the counts."""

import pytest

from benchmarks.counts import JOBS, count_step, llama, standin_ranks

MODEL = llama(blocks=16, width=32, tokens=4)
MODEL_SYNCS = 1  # transformers looks for packed samples.
NOT_RESHARDING = ["stage 3, all cached", "stage 2", "stage 2, overlap_param_gather"]


@pytest.fixture(scope="module")
def ranks():
    with standin_ranks(2) as ranks:
        yield ranks


def count_both(ranks, ours, model):
    theirs = "FSDP2" if ours == "stage 3" else "FSDP2, not resharding"
    return [ranks.run(count_step, JOBS[name], model)[0] for name in (ours, theirs)]


def shard_bytes(*modules):
    """Of their 16-bit weights, on each of the 2 ranks."""
    return sum(param.numel() for module in modules for param in module.parameters())


@pytest.mark.parametrize("ours", ["stage 3", *(pytest.param(name, marks=pytest.mark.slow) for name in NOT_RESHARDING)])
def test_a_step_asks_no_more_than_fsdp2(ranks, ours):
    got, peer = count_both(ranks, ours, MODEL)
    assert got["host syncs"] <= MODEL_SYNCS + 1
    assert got["launches"] <= peer["launches"]
    model = MODEL.build()
    # Resharding exposes the same units as FSDP2 does. On top come the persistent norms, and each gradient's norms.
    small = sum(2 * 2 * 4 + (2 * param.numel() if param.dim() == 1 else 0) for param in model.parameters())
    assert got["exposed bytes"] <= peer["exposed bytes"] + (small if ours == "stage 3" else 0)
    allowed = {
        "stage 3, all cached": 0,
        # FSDP2 keeps no 16-bit shards. Our smaller gradients make up for those of all but the two blocks in use.
        "stage 3": shard_bytes(*model.model.layers[:2]),
    }
    # Stage 2 still has the full weights when the gradients are complete, where FSDP2 has freed them.
    assert got["peak bytes"] <= peer["peak bytes"] + allowed.get(ours, shard_bytes(model))


@pytest.mark.slow
@pytest.mark.parametrize("ours", ["stage 3", *NOT_RESHARDING])
def test_the_peak_where_activations_set_it(ranks, ours):
    got, peer = count_both(ranks, ours, llama(blocks=16, width=32, tokens=64))
    assert got["peak bytes"] <= peer["peak bytes"] + (shard_bytes(MODEL.build()) if ours == "stage 3" else 0)
