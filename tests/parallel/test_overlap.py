"""Tensor parallelism's collectives run beside its products. The stand-in GPU shows which are waited for at once."""

from collections import Counter
from contextlib import contextmanager

import torch

import dsbackend
from dsbackend import parallel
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


def exposed_share(overlaps):
    model = build("llama", num_hidden_layers=8)
    config = config_for(0, tensor_parallel={"autotp_size": 2, "tp_overlap_comm": overlaps})
    dsbackend.initialize(model=model, config=config)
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
