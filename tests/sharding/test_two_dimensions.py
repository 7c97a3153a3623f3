"""A weight that is cut along two mesh axes counts once in the norm, saves, and resumes on another layout."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from dsbackend.distributed.mesh import Mesh, set_current_mesh
from dsbackend.parallel.tensor.shards import local_shard, record_spec
from dsbackend.sharding.dims import ParallelDims
from dsbackend.sharding.spec import Shard, ShardingSpec
from tests.support.jobs import Job
from tests.support.ranks import run_on_ranks

SHAPES = {"both": (5, 7), "rows": (5, 7)}
PLACEMENTS = {"both": {"tp_row": Shard(0), "tp_col": Shard(1)}, "rows": {"tp_row": Shard(0)}}
JOB = Job(clipping=1.0)


class Grid(nn.Module):
    """The loss is a sum over elements, so each rank's part needs no other rank."""

    def __init__(self, mesh=None):
        super().__init__()
        torch.manual_seed(0)
        for name, shape in SHAPES.items():
            spec, values = ShardingSpec(None, shape, PLACEMENTS[name]), torch.randn(shape)
            self.register_parameter(name, nn.Parameter(local_shard(values, spec, mesh) if mesh else values))
            if mesh:
                record_spec(self, name, spec)

    def forward(self):
        return sum(param.sin().sum() for param in (self.both, self.rows))


def take_two_steps(degrees, stage, load, save):
    import dsbackend

    mesh = Mesh(ParallelDims.of(4, **degrees), torch.device("cpu"))
    model = Grid(mesh if degrees else None)
    options = {"optimizer": JOB.optimizer(model), "config": JOB.config(stage), "mpu": SimpleNamespace(mesh=mesh)}
    engine = dsbackend.initialize(model=model, **options)[0]
    set_current_mesh(None)
    if load:
        engine.load_checkpoint(load)
    for _ in range(2):
        engine.backward(engine())
        engine.step()
    engine.save_checkpoint(save)
    return engine._consolidated_16bit_state_dict()


@pytest.mark.parametrize("later", [{}, {"tp_row": 1, "tp_col": 2}, {"tp_row": 4, "tp_col": 1}])
def test_it_trains_as_one_process_across_a_change_of_layout(tmp_path, later):
    run_on_ranks(take_two_steps, {"tp_row": 2, "tp_col": 2}, 1, None, tmp_path / "first", world=4)
    got = run_on_ranks(take_two_steps, later, 3, tmp_path / "first", tmp_path / "second", world=4)[0]
    model = Grid()
    optimizer = JOB.optimizer(model)
    for _ in range(4):
        optimizer.zero_grad()
        model().backward()
        nn.utils.clip_grad_norm_(model.parameters(), JOB.clipping)
        optimizer.step()
    torch.testing.assert_close(got, model.state_dict())
