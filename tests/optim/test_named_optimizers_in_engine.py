"""An optimizer named in the config gives, sharded, what it gives alone on the whole batch."""

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.optim.factory import build_optimizer, build_scheduler
from tests.support.ranks import DEVICE, run_on_ranks

SCHEDULE = {"type": "OneCycleLR", "params": {"max_lr": 0.05, "total_steps": 8, "cycle_momentum": False}}


def model_and_batches():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 13), torch.nn.Tanh(), torch.nn.Linear(13, 5))
    return model.to(DEVICE), torch.randn(4, 32, 7).to(DEVICE)


def train_sharded(section, stage):
    model, batches = model_and_batches()
    config = {"train_batch_size": 32, "gradient_clipping": 0.1, "zero_optimization": {"stage": stage}}
    engine = dsbackend.initialize(model=model, config={**config, "optimizer": section, "scheduler": SCHEDULE})[0]
    for batch in batches:
        engine.backward(engine(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean())
        engine.step()
    with dsbackend.zero.GatheredParameters(list(model.parameters())):
        return [param.detach().cpu().clone() for param in model.parameters()]


def train_alone(section):
    model, batches = model_and_batches()
    optimizer = build_optimizer(section["type"], section["params"], model.parameters())
    scheduler = build_scheduler(SCHEDULE["type"], SCHEDULE["params"], optimizer)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    return [param.detach().cpu() for param in model.parameters()]


@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("type", ["Muon", "Lamb", "Lion", "Adagrad", "RMSprop", "Adafactor"])
def test_sharding_does_not_change_the_result(type, stage):
    section = {"type": type, "params": {"weight_decay": 0.1}}
    expected = train_alone(section)
    for weights in run_on_ranks(train_sharded, section, stage):
        torch.testing.assert_close(weights, expected)  # In fp32 only the order of the sums differs.
