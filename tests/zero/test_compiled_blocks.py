"""`block.compile(fullgraph=True)` gives one graph a block at every stage, and the same training."""

from dataclasses import replace

import pytest
import torch

from tests.support.jobs import Job, TinyModel, assert_same_run, train, with_plain_torch
from tests.support.ranks import run_on_ranks


class GraphCounter:
    """A compiler backend that runs graphs as they are."""

    def __init__(self):
        self.graphs, self.num_runs = [], 0

    def __call__(self, graph, _inputs):
        self.graphs.append(graph)

        def run(*args):
            self.num_runs += 1
            return graph(*args)

        return run


def train_compiled(stage, when):
    torch.compiler.reset()
    job, model, counter = Job(), TinyModel(), GraphCounter()

    def compile_blocks():
        for block in model.blocks:
            block.compile(fullgraph=True, backend=counter)

    if when == "before initialize":
        compile_blocks()
    engine = replace(job, model=lambda: model).start(stage)
    if when != "before initialize":
        compile_blocks()
    run = train(engine, job)
    assert counter.num_runs == job.steps * len(model.blocks)
    assert len(counter.graphs) == 1  # The blocks are alike, so they share it.
    return run


@pytest.mark.parametrize("when", ["before initialize", "after initialize"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_each_block_is_one_graph(stage, when):
    assert_same_run(run_on_ranks(train_compiled, stage, when)[0], with_plain_torch(Job(), 2))
