"""A step on the stand-in GPU beside FSDP2's, on a Llama of 16 blocks. `benchmarks.counts` prints the counts."""

import pytest

from benchmarks.counts import JOBS, count_step, llama, standin_ranks

MODEL = llama(blocks=16, width=32, tokens=4)
MODEL_SYNCS = 1  # transformers looks for packed samples.


@pytest.fixture(scope="module")
def ranks():
    with standin_ranks(2) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("stage 3", "FSDP2"),
        pytest.param("stage 3, all cached", "FSDP2, not resharding", marks=pytest.mark.slow),
        pytest.param("stage 2", "FSDP2, not resharding", marks=pytest.mark.slow),
        pytest.param("stage 2, overlap_param_gather", "FSDP2, not resharding", marks=pytest.mark.slow),
    ],
)
def test_a_step_asks_no_more_than_fsdp2(ranks, ours, theirs):
    got, peer = (ranks.run(count_step, JOBS[name], MODEL)[0] for name in (ours, theirs))
    assert got["host syncs"] <= MODEL_SYNCS + 1
    assert got["launches"] <= peer["launches"]
    assert got["exposed bytes"] <= peer["exposed bytes"] / (1 if ours == "stage 2" else 4)
    # FSDP2 casts its fp32 shard for each all-gather, where we keep the 16-bit shard: 2 bytes a parameter on 2 ranks.
    assert got["peak bytes"] <= peer["peak bytes"] + sum(param.numel() for param in MODEL.build().parameters())
