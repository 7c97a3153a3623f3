"""Stage 3, when a program reaches weights by unusual ways: the right result, or an error that names the fix."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend.errors import CommunicationError
from tests.support.jobs import Job, TinyModel, assert_same_run, with_dsbackend, with_plain_torch
from tests.support.ranks import Ranks, run_on_ranks


class Keeping(TinyModel):
    def __init__(self):
        super().__init__()
        self.kept = [self.blocks[0].up.weight, self.blocks[2].down.bias]

    def forward(self, tokens):
        return (
            super().forward(tokens) * self.kept[0].detach().norm()
            + sum(p.square().sum() for p in self.kept) * tokens[:, None]
        )


class Penalized(TinyModel):
    def __init__(self, is_registered):
        super().__init__()
        for param in self.blocks[1].parameters() if is_registered else ():
            dsbackend.zero.register_external_parameter(self, param)

    def forward(self, tokens):
        return super().forward(tokens) * sum(param.square().mean() for param in self.blocks[1].parameters())


@pytest.mark.parametrize("model", [Keeping, partial(Penalized, True), partial(Penalized, False)])
def test_parameters_are_gathered_however_a_forward_reaches_them(model):
    job = Job(model=model, clipping=1.0)
    assert_same_run(run_on_ranks(with_dsbackend, job, 3)[0], with_plain_torch(job, 2))


def kinds_of_list():
    engine = Job(model=Keeping).start(3)
    copied = copy.deepcopy(engine.module)
    engine.destroy()
    return type(copied.kept), type(engine.module.kept), copied.kept[0] is copied.blocks[0].up.weight


def test_a_copy_and_a_freed_model_have_plain_lists():
    assert run_on_ranks(kinds_of_list)[0] == (list, list, True)


def build_different_shapes():
    with pytest.raises(CommunicationError, match=r"diverged.*Linear.weight.*shape"), dsbackend.zero.Init():
        nn.Linear(3, 9 - dist.get_rank())


def test_different_shapes_under_init_are_named():
    with Ranks(2) as ranks:
        ranks.run(build_different_shapes)


def pool_after_a_forward():
    model = nn.Sequential(*(nn.Linear(1500 + width, 1501 + width) for width in range(12)))
    engine = dsbackend.initialize(model=model, config=Job().config(3))[0]
    with torch.no_grad():
        engine(torch.zeros(1500))
    return engine.runtime.memory.pool.nbytes / sum(4 * param.ds_numel for param in model.parameters())


def test_units_of_many_sizes_do_not_all_stay_in_the_pool():
    assert max(run_on_ranks(pool_after_a_forward)) < 0.7
