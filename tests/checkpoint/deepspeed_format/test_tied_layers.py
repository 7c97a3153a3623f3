"""Resuming DeepSpeed's pipelines with tied layers, whose files say neither which layers are tied nor on which stage."""

import pytest
import torch
from torch import nn

from tests.support.ranks import Ranks, run_on_redirected_ranks
from tests.support.real_deepspeed import use_real_deepspeed

WIDTH = 6


class Matrix(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)


class Drifting(Matrix):
    """Its buffer follows its inputs, so each stage's copy differs while all the parameters are tied."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, hidden):
        self.mean.lerp_(hidden.detach().mean(0), 0.5)
        return super().forward(hidden - self.mean)


class Branches(nn.Module):
    """The two biases get equal gradients, like those of a transformer with parallel attention."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return self.left(hidden) + self.right(hidden.tanh())


class Frozen(Matrix):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)


def call(module, hidden):
    return module(hidden)


def around(kind, middle=(nn.Linear, WIDTH, WIDTH)):
    from deepspeed.pipe import LayerSpec, TiedLayerSpec

    return [TiedLayerSpec("ends", kind), LayerSpec(*middle), LayerSpec(*middle), TiedLayerSpec("ends", kind)]


def own_buffers():
    return around(Drifting)


def frozen():
    return around(Frozen)


def equal_gradients():
    return around(Matrix, middle=(Branches,))


def first_use_without_a_file():
    from deepspeed.pipe import TiedLayerSpec

    first = TiedLayerSpec("outer", Matrix, forward_fn=call)
    return [first, TiedLayerSpec("inner", Matrix), TiedLayerSpec("inner", Matrix), TiedLayerSpec("outer", Matrix)]


def batches(step):
    generator = torch.Generator().manual_seed(step)
    return iter([tuple(torch.randn(2, 4, WIDTH, generator=generator)) for _ in range(2)])


def losses_after_checkpoint(folder, layers, zero, saves):
    import deepspeed

    module = deepspeed.pipe.PipelineModule(layers(), num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
    optimizer = torch.optim.Adam([param for param in module.parameters() if param.requires_grad], lr=0.05)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": zero},
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    if saves:
        for step in range(2):
            engine.train_batch(batches(step))
        engine.save_checkpoint(str(folder))
    else:
        engine.load_checkpoint(str(folder))
    return [engine.train_batch(batches(step)).item() for step in range(2, 5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "zero"), [(own_buffers, 1), (frozen, 1), (equal_gradients, 0), (first_use_without_a_file, 0)]
)
def test_training_goes_on_as_in_deepspeed(layers, zero, tmp_path):
    with Ranks(2, setup=use_real_deepspeed) as ranks:
        expected = ranks.run(losses_after_checkpoint, tmp_path, layers, zero, saves=True)[0]
    for losses in run_on_redirected_ranks(losses_after_checkpoint, tmp_path, layers, zero, saves=False):
        assert losses == pytest.approx(expected, abs=1e-5)
