"""Models in which ranks could drift apart, or compute something else, without any error."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsbackend
from dsbackend import parallel
from dsbackend.parallel.moe import MoE
from dsbackend.pipe import PipelineModule
from tests.support.ranks import Ranks


@pytest.fixture
def ranks():
    with Ranks(2) as fresh:  # These tests leave model-parallel groups and random streams behind.
        yield fresh


def start(model, mpu=None, **config):
    config = {"train_micro_batch_size_per_gpu": 4, **config}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return dsbackend.initialize(model=model, optimizer=optimizer, mpu=mpu, config=config)[0]


class WithExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.split = nn.Sequential(parallel.ColumnParallelLinear(8, 8), parallel.RowParallelLinear(8, 8))
        self.mixture = MoE(8, nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 8)), 4, 2, k=2)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, x):
        output, auxiliary, _ = self.mixture(self.split(x))
        return self.head(output).square().mean() + 0.01 * auxiliary


def replicated_head():
    torch.manual_seed(0)
    mpu = parallel.initialize_model_parallel(2)
    engine, generator = start(WithExperts(), mpu), torch.Generator().manual_seed(1)
    for _ in range(5):
        engine.backward(engine(torch.randn(33, 8, generator=generator)))
        engine.step()
    return engine.head[1].weight.tolist()


def test_dropout_in_experts_leaves_tensor_parallel_ranks_alike(ranks):
    first, second = ranks.run(replicated_head)
    assert first == second


def resume_unmarked_slices(folder):
    mpu = parallel.initialize_model_parallel(2)
    torch.manual_seed(dist.get_rank())
    trained, resumed = nn.Linear(4, 4), nn.Linear(4, 4)
    nn.init.zeros_(trained.bias)
    nn.init.zeros_(resumed.bias)
    engine = start(trained, mpu)
    engine.backward(engine(torch.ones(4, 4)).square().sum())
    engine.step()
    engine.save_checkpoint(folder)
    start(resumed, mpu).load_checkpoint(folder)
    torch.testing.assert_close(resumed.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_unmarked_slices_that_start_equal_are_all_saved(ranks, tmp_path):
    ranks.run(resume_unmarked_slices, tmp_path)


def split_around_a_weightless_norm():
    torch.manual_seed(0)
    model, x = nn.Sequential(), torch.randn(4, 4)
    for name, layer in [
        ("fc1", nn.Linear(4, 8)),
        ("norm", nn.LayerNorm(8, elementwise_affine=False)),
        ("fc2", nn.Linear(8, 4)),
    ]:
        model.add_module(name, layer)
    expected = model(x)
    torch.testing.assert_close(start(model, tensor_parallel={"autotp_size": 2})(x), expected)


def test_a_norm_without_weights_sees_all_features(ranks):
    ranks.run(split_around_a_weightless_norm)


def first_layer_moves():
    layers = [*(nn.Linear(4, 4) for _ in range(4)), nn.LayerNorm(4)]
    before, reentrant = layers[0].weight.detach().clone(), partial(checkpoint, use_reentrant=True)
    options = {"activation_checkpoint_func": reentrant, "checkpointable_layers": ["Linear"]}
    module = PipelineModule(layers, 2, loss_fn=nn.MSELoss(), activation_checkpoint_interval=1, **options)
    start(module).train_batch(iter([(torch.randn(4, 4), torch.randn(4, 4))]))
    return not torch.equal(layers[0].weight, before)


def test_a_pipeline_with_a_reentrant_checkpoint_trains_its_first_layers(ranks):
    assert ranks.run(first_layer_moves)[0]
