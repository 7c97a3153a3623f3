"""Plans for automatic tensor parallelism that have only column rules, or that stand in the model's config."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dsbackend
from dsbackend import parallel
from tests.support.ranks import run_on_ranks

SHAPES = {"layers.0.widen": (6, 4), "layers.0.narrow": (4, 6), "lm_head": (8, 4)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen = nn.Linear(4, 6)
        self.narrow = nn.Linear(6, 4)

    def forward(self, x):
        return self.narrow(self.widen(x).tanh())


class Model(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.layers = nn.Sequential(Block(), Block())
        self.lm_head = nn.Linear(4, 8)

    def forward(self, x):
        return self.lm_head(self.layers(x))


def train(plan, rules, cut_shapes):
    model = Model()
    plain = Model()
    model.config = SimpleNamespace(base_model_tp_plan=plan)
    section = {"autotp_size": 2, "partition_config": {"layer_specs": rules}}
    config = {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0, "tensor_parallel": section}
    engine = dsbackend.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.5), config=config)[0]
    assert {name: model.get_submodule(name).weight.shape for name in SHAPES} == SHAPES | cut_shapes
    x = torch.linspace(-1, 1, 12).view(3, 4)
    engine.backward(engine(x.to(engine.device)).square().mean())
    engine.step()
    plain(x).square().mean().backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    torch.testing.assert_close(engine(x.to(engine.device)).cpu(), plain(x))
    parallel.use_mpu(None)


@pytest.mark.parametrize(
    ("plan", "rules", "cut_shapes"),
    [
        ({"*.widen": "colwise", "*.narrow": "rowwise"}, [], {"layers.0.widen": (3, 4), "layers.0.narrow": (4, 3)}),
        ({"*.widen": "colwise", "*.narrow": "colwise"}, [], {"layers.0.widen": (3, 4), "layers.0.narrow": (2, 6)}),
        (None, [{"patterns": [".*widen"], "partition_type": "column"}], {"layers.0.widen": (3, 4)}),
        (None, [{"patterns": ["lm_head"], "gather_output": True}], {"lm_head": (4, 4)}),
    ],
)
def test_the_named_layers_are_split_and_train_as_whole_ones(plan, rules, cut_shapes):
    run_on_ranks(train, plan, rules, cut_shapes)
