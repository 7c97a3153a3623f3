"""The examples in docs/contributing.md, run from the page. Each trains as plain PyTorch does."""

from unittest import mock

import pytest
import torch
from torch import nn

from dsbackend import transforms
from dsbackend.distributed.mesh import Mesh
from dsbackend.parallel.tensor.shards import local_shard, record_spec
from dsbackend.patching.forwards import wrap_forward
from dsbackend.patching.transform import Transform
from dsbackend.sharding.dims import ParallelDims
from dsbackend.sharding.spec import Shard, ShardingSpec
from dsbackend.zero.reducers import GradientReducer, PendingReduction
from dsbackend.zero.weight_formats import WeightFormat
from tests.docs.pages import code_blocks
from tests.support.jobs import Job, TinyModel, assert_same_run, with_dsbackend, with_plain_torch
from tests.support.ranks import run_on_ranks
from tests.zero import test_extensions

CLASSES = [GradientReducer, Mesh, ParallelDims, PendingReduction, Shard, ShardingSpec, Transform, WeightFormat]
IMPORTS = {value.__name__: value for value in (*CLASSES, record_spec, local_shard, wrap_forward)} | {
    "torch": torch,
    "nn": nn,
}


def run_example(word, **given):
    (text,) = [block.text for block in code_blocks("docs/contributing.md") if word in block.text]
    names = IMPORTS | given
    exec(text, names)
    return names


def train_with_extension(name):
    return test_extensions.train_with(run_example(name)[name]())


@pytest.mark.parametrize("name", ["FrozenCodes", "AllToAll"])
def test_the_weight_format_and_the_reducer(name):
    assert_same_run(run_on_ranks(train_with_extension, name)[0], with_plain_torch(test_extensions.JOB, 2))


def cut_a_weight(full):
    layer = nn.Linear(1, 1)
    run_example("tp_row", world_size=4, device=torch.device("cpu"), full=full, layer=layer)
    return layer.weight.detach()


def test_the_parallel_axes():
    full = torch.arange(24.0).view(4, 6)
    quarters = [quarter for rows in full.chunk(2) for quarter in rows.chunk(2, dim=1)]
    torch.testing.assert_close(run_on_ranks(cut_a_weight, full, world=4), quarters)


def capped_by_hooks():
    model = TinyModel()
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda _module, _inputs, output: 30 * torch.tanh(output / 30))
    return model


def train_with_transform():
    with mock.patch.object(transforms, "TRANSFORMS", [*transforms.TRANSFORMS, run_example("SoftCap")["SoftCap"]()]):
        return with_dsbackend(Job(), 3)


def test_the_model_transform():
    assert_same_run(run_on_ranks(train_with_transform)[0], with_plain_torch(Job(model=capped_by_hooks), 2))
