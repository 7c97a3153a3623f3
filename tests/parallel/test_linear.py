"""The one linear autograd function: its options combine, and each gives plain PyTorch's gradients."""

import torch
import torch.distributed as dist
from torch import nn

from dsbackend import parallel
from dsbackend.parallel.pipeline.backward_weight import BackwardWeights
from tests.support.ranks import run_on_ranks


def both_forms():
    parallel.initialize_model_parallel(2)
    models = []
    for column, row in ((parallel.ColumnParallelLinear, parallel.RowParallelLinear), (nn.Linear, nn.Linear)):
        torch.manual_seed(0)
        models.append(nn.Sequential(column(4, 6), nn.Tanh(), row(6, 4)))
    parallel.use_mpu(None)
    return *models, torch.randn(3, 4, requires_grad=True)


def assert_shards_of(split, plain):
    for index, dim in ((0, 0), (2, 1)):
        torch.testing.assert_close(split[index].weight.grad, plain[index].weight.grad.chunk(2, dim)[dist.get_rank()])


def defer_parallel_layers():
    split, plain, x = both_forms()
    plain(x).square().sum().backward()
    with BackwardWeights(split, set(split.parameters())).collecting() as adders:
        split(x).square().sum().backward()
    assert split[0].weight.grad is None
    assert split[2].weight.grad is None
    for add in adders.values():
        add()
    assert_shards_of(split, plain)


def test_the_weight_gradients_of_parallel_layers_are_deferred():
    run_on_ranks(defer_parallel_layers)


def penalize_the_gradient():
    split, plain, x = both_forms()
    for model in (split, plain):
        torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum().backward()
    assert_shards_of(split, plain)


def test_parallel_layers_have_second_derivatives():
    run_on_ranks(penalize_the_gradient)


def test_a_weight_with_a_hook_is_not_deferred():
    layer = nn.Linear(2, 2)
    layer.weight.register_hook(lambda grad: grad * torch.eye(2))
    with BackwardWeights(layer, {layer.weight}).collecting() as adders:
        layer(torch.ones(1, 2)).sum().backward()
    assert (adders, layer.weight.grad.tolist()) == ({}, [[1, 0], [0, 1]])
