"""Tensor parallelism's collectives run beside its products. The stand-in GPU shows which are waited for at once."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch

import dsbackend
from dsbackend import parallel
from examples.grid_gpt.model import Block, Sizes
from tests.parallel.test_hugging_face import build
from tests.support.gpu_standin import checker
from tests.support.parallel_jobs import config_for
from tests.support.ranks import run_on_standin

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")


@contextmanager
def counting_bytes():
    """A collective is exposed if the compute stream waits for it with no matrix product launched since its start."""
    launch, compute, in_flight, counts = checker.launch, torch.cuda.current_device(), [], Counter()

    def watched(stream, name, uses):
        launch(stream, name, uses)
        if "::" not in name and "Triton" not in name:
            size = max(sum(use.end - use.start for use in uses if use.written == kind) for kind in (True, False))
            in_flight.append((stream, checker.record(stream)[stream], size))
            counts.update(all=size, exposed=size)
        elif name.split(".")[0] in PRODUCTS:
            now = checker.record(compute)
            counts["exposed"] -= sum(size for on, tick, size in in_flight if now.get(on, 0) < tick)
            in_flight.clear()

    checker.launch = watched
    try:
        yield counts
    finally:
        del checker.launch


def exposed_share(overlaps, blocks=8, is_trained=True, shards_sequence=True):
    model = build("llama", num_hidden_layers=blocks)
    model.model.layers.requires_grad_(is_trained)
    config = config_for(0, tensor_parallel={"autotp_size": 2, "tp_overlap_comm": overlaps})
    dsbackend.initialize(model=model, config=config | {"dsbackend": {"autotp_shards_sequence": shards_sequence}})
    parallel.use_mpu(None)
    embeddings = torch.ones(2, 16, 16, device="cuda", requires_grad=True)
    with counting_bytes() as counts:
        model.model(inputs_embeds=embeddings).last_hidden_state.sum().backward()
    return counts["exposed"] / counts["all"], embeddings.grad.cpu()


def test_most_bytes_travel_while_a_product_runs():
    (plain, wanted), (chunked, found) = (run_on_standin(exposed_share, overlaps)[0] for overlaps in (False, True))

    # Of a pair's five collectives, two hide behind backward's products. Chunks hide 3 / 4 of each of the others.
    assert plain == (8 * 2 * 3 + 2) / (8 * 2 * 5 + 2)
    assert chunked == (8 * 2 * 3 / 4 + 2) / (8 * 2 * 5 + 2)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("shards_sequence", "per_pair", "at_the_ends"), [(True, 4, 2), pytest.param(False, 2, 0, marks=pytest.mark.slow)]
)
def test_chunks_hide_the_reduction_of_a_layer_without_a_weight_gradient(shards_sequence, per_pair, at_the_ends):
    (plain, wanted), (chunked, found) = (
        run_on_standin(exposed_share, overlaps, 2, False, shards_sequence)[0] for overlaps in (False, True)
    )

    assert plain == 1
    assert chunked == (2 * 2 * per_pair / 4 + at_the_ends) / (2 * 2 * per_pair + at_the_ends)
    torch.testing.assert_close(found, wanted)


def exposed_shares_of_a_block(mode, sequence_dim, overlaps):
    """Of forward and of backward."""
    mpu = parallel.initialize_model_parallel(torch.distributed.get_world_size(), mode=mode)
    block = Block(Sizes(sequence_dim=sequence_dim))
    dsbackend.initialize(model=block, config=config_for(0, tensor_parallel={"tp_overlap_comm": overlaps}), mpu=mpu)
    x = parallel.split_hidden(torch.ones(8, 16, 64, device="cuda"), sequence_dim).requires_grad_()
    parallel.use_mpu(None)
    with counting_bytes() as forward:
        y = block(x)
    with counting_bytes() as backward:
        torch.autograd.grad(y.sum(), [x, *block.parameters()])
    return [counts["exposed"] / counts["all"] for counts in (forward, backward)]


@pytest.mark.parametrize(
    ("mode", "world", "sequence_dim", "plain", "chunked"),
    [
        ("1d", 2, None, [1, 0], [1 / 4, 0]),
        ("1d", 2, 1, [1, 1 / 3], [1 / 4, 1 / 12]),
        pytest.param("2d", 4, 1, [1, 9 / 23], [1 / 4, 9 / 92], marks=pytest.mark.slow),
    ],
)
def test_what_hand_written_layers_wait_for(mode, world, sequence_dim, plain, chunked):
    for overlaps, wanted in ((False, plain), (True, chunked)):
        found = run_on_standin(exposed_shares_of_a_block, mode, sequence_dim, overlaps, world=world)[0]
        assert found == pytest.approx(wanted, abs=0.02)  # A grid's norms exchange a few numbers too.
