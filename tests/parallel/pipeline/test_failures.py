"""What goes wrong on one rank ends on every rank, with its cause."""

from collections import UserDict
from itertools import islice

import pytest
import torch
from torch import nn

import dsbackend
from dsbackend.errors import DsbackendError
from dsbackend.pipe import LayerSpec, PipeDataParallelTopology, PipelineModule, TiedLayerSpec
from tests.support.pipeline_jobs import Job, assert_same, make_layers, on_plain_torch, weights_of
from tests.support.ranks import Ranks, run_on_ranks


def linears(count):
    return [LayerSpec(nn.Linear, 2, 2) for _ in range(count)]


def under_init():
    with dsbackend.zero.Init():
        PipelineModule(linears(2), 2)


def changed_before_interleaving():
    module = PipelineModule(linears(4), 2)
    for layer in module.forward_funcs:
        layer.extra = nn.Parameter(torch.ones(1))
    dsbackend.initialize(model=module, config=Job("interleaved").config())


def different_counts():
    job = Job()
    engine = job.start()
    engine.eval_batch(job.batches(0, 0), num_micro_batches=1 + engine.stage_id)


def no_micro_batches_on_one_rank():
    job = Job()
    engine = job.start()
    engine.eval_batch(job.batches(0, 0), num_micro_batches=engine.stage_id)


def no_data_on_the_last_stage():
    job = Job()
    engine = job.start()
    engine.train_batch(job.batches(0, 0) if engine.is_first_stage() else None)


def outputs_of_different_shapes():
    job = Job(lengths=((5, 3),))
    job.start().eval_batch(job.batches(0, 0), compute_loss=False)


REFUSALS = {
    "2 stages, but only 1 layers": lambda: PipelineModule(linears(1), 2),
    "num_stages is 3, which does not divide the 2 ranks": lambda: PipelineModule(linears(4), 3),
    "num_stages is 0": lambda: PipelineModule(linears(4), 0),
    "needs num_stages or a topology": lambda: PipelineModule(linears(4)),
    "the world size is 2": lambda: PipelineModule(linears(4), topology=PipeDataParallelTopology(2, 2)),
    "partition_method is 'best'": lambda: PipelineModule(linears(4), 2, partition_method="best"),
    "matches none of: Linear": lambda: PipelineModule(linears(4), 2, partition_method="type:conv"),
    "regular expression is wrong": lambda: PipelineModule(linears(4), 2, partition_method="type:("),
    "sample_batch": lambda: PipelineModule(linears(4), 2, partition_method="profile"),
    "Layer 1 is <class": lambda: PipelineModule([nn.Tanh(), nn.Tanh], 2),
    "negative dimension": lambda: PipelineModule(
        [*linears(1), LayerSpec(nn.Linear, 2, -1)], 2, partition_method="uniform"
    ),
    "has no weight 'table'": lambda: PipelineModule(
        [TiedLayerSpec("t", nn.Linear, 2, 2, tied_weight_attr="table")] * 2, 2
    ),
    "differs between its stages": lambda: PipelineModule([TiedLayerSpec("t", nn.Linear, 2, n) for n in (2, 3)], 2),
    "zero.Init": under_init,
    "2 stages of 2 chunks each, but only 3 layers": lambda: Job("interleaved").start(make_layers()[:3]),
    "has been changed since it was built": changed_before_interleaving,
    'for "interleaved"': lambda: Job("gpipe", options={"chunks_per_stage": 2}).start(),
    "Call train_batch": lambda: Job().start()(torch.ones(1)),
    "needs an iterator": lambda: Job().start().train_batch([]),
    "must be a pair": lambda: Job().start().train_batch(iter([{"input_ids": 1}])),
    "is a UserDict": lambda: Job().start().train_batch(iter([UserDict(input_ids=1, labels=1)])),  # As collators give.
    "whole number of micro-batches, and got 0": no_micro_batches_on_one_rank,
    "has no data": no_data_on_the_last_stage,
    "have diverged": different_counts,
    "Pass reduce_output=None": outputs_of_different_shapes,
}


def message_of(cause):
    with pytest.raises((DsbackendError, RuntimeError)) as caught:
        REFUSALS[cause]()
    return str(caught.value)


@pytest.mark.parametrize("cause", REFUSALS)
def test_every_rank_names_the_cause(cause):
    for message in run_on_ranks(message_of, cause):
        assert cause in message


def run_out_then_train(job, count):
    engine = job.start()
    replica = engine.grid.get_data_parallel_rank()
    is_short = engine.global_rank == engine.world_size - 1
    with pytest.raises(StopIteration, match=f"rank 3 was exhausted after {count} of the 4 micro-batches"):
        engine.train_batch(islice(job.batches(7, replica), count if is_short else None))
    return job.train(engine, range(job.steps)), weights_of(engine), engine.get_global_grad_norm().item()


@pytest.mark.parametrize(("schedule", "zero", "count"), [("1f1b", 0, 0), ("1f1b", 0, 3), ("zero_bubble", 3, 1)])
def test_an_exhausted_iterator_raises_everywhere_and_leaves_no_trace(schedule, zero, count):
    job = Job(schedule, zero=zero, steps=2)
    assert_same(run_on_ranks(run_out_then_train, job, count, world=4), on_plain_torch(job, 2))


def fail_on_one_rank(job, culprit, in_backward):
    layers, calls = make_layers(), []

    def fail(*_):
        calls.append(None)
        if len(calls) == job.micro_batches + 2 and torch.distributed.get_rank() == culprit:
            raise ValueError("a NaN in the soup")

    for block in (layers[1], layers[7]):
        if in_backward:
            block.norm.weight.register_hook(fail)
        else:
            block.register_forward_pre_hook(fail)
    job.train(job.start(layers), range(2))


@pytest.mark.parametrize(("stages", "zero", "culprit", "in_backward"), [(2, 3, 3, False), (4, 0, 0, True)])
def test_an_exception_in_one_stage_ends_every_rank(stages, zero, culprit, in_backward):
    # The ranks stay alive and their timeout is far off, so neither a closed process nor a timeout ends the others.
    with Ranks(4, timeout=600) as ranks:
        job = Job(stages=stages, zero=zero)
        outcomes = list(ranks.outcomes(fail_on_one_rank, job, culprit, in_backward, deadline=60))
    for rank, succeeded, trace in outcomes:
        last_line = trace.strip().splitlines()[-1]
        assert not succeeded
        assert "ValueError: a NaN in the soup" in last_line
        assert rank == culprit or f"Rank {culprit} (pipeline stage" in last_line
