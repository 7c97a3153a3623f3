"""Programs that are legal and rare: several engines in one graph, edits behind the engine's back, interrupts."""

import gc
import os
import time
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from dsbackend import zero
from dsbackend.distributed import group as transport
from dsbackend.distributed import host
from dsbackend.errors import CommunicationError, UsageError
from tests.support.jobs import (
    WIDTH,
    Block,
    Job,
    assert_same_run,
    sgd,
    slots_of_this_rank,
    train,
    whole_weights,
    with_dsbackend,
    with_plain_torch,
)
from tests.support.ranks import Ranks, run_on_ranks
from tests.support.strict import strict_transport

SGD = Job(optimizer=sgd)


class Stack(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, skipped=None, reentrant=False):
        for number, block in enumerate(self.blocks):
            if number != skipped:
                x = checkpoint(block, x, use_reentrant=True) if reentrant else block(x)
        return x


def features(step, slot, shape=(4, WIDTH)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * step + slot))


def pair():
    return nn.ModuleList([Stack(0), Stack(1)])


def chained_loss(models, step, slot):
    return models[1](models[0](features(step, slot))).square().mean()


def diverging_loss(models, step, slot):
    return models[1](models[0](features(step, slot)), skipped=0 if slot % 2 == step % 2 else None).square().mean()


def train_two_engines(job, stage, strict):
    with strict_transport(strict):
        models = pair()
        engines = [replace(job, model=lambda model=model: model).start(stage) for model in models]
        for step in range(job.steps):
            for slot in slots_of_this_rank(job.accumulation):
                engines[0].backward(job.loss(engines, step, slot))
                for engine in engines:
                    engine.step()
        return whole_weights(models)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("stage", "loss"), [(0, diverging_loss), (2, diverging_loss), (3, chained_loss)])
def test_one_backward_trains_two_engines(stage, loss, strict):
    job = Job(pair, sgd, loss, accumulation=2)
    for weights in run_on_ranks(train_two_engines, job, stage, strict):
        torch.testing.assert_close(weights, with_plain_torch(job, 2).weights)


def mix_loss_scales():
    first, second = (Job(Stack, extra={"fp16": {"enabled": True, "loss_scale": scale}}).start(2) for scale in (2, 4))
    first.backward(second(first(features(0, 0).half())).float().mean())
    with pytest.raises(UsageError, match="another fp16 loss scale"):
        second.step()


def test_gradients_under_another_engines_loss_scale_are_refused():
    run_on_ranks(mix_loss_scales)


def matched_features(models, step, slot):
    found = []
    with models[1].blocks[1].up.register_forward_hook(lambda _module, _args, output: found.append(output)):
        models[1](models[0](features(step, slot)))
    return found[0].square().mean()


def test_a_loss_on_features_hooked_from_another_stage_3_engine():
    job = Job(pair, sgd, matched_features)
    torch.testing.assert_close(run_on_ranks(train_two_engines, job, 3, True)[0], with_plain_torch(job, 2).weights)


class Aliasing(nn.Module):
    """The offset's gradient is a view of the one that backward goes on with, and blocks overwrite their input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(32, 32)) for _ in range(3))
        self.offset = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) + x
        return x + self.offset.unsqueeze(0)


def aliasing_loss(model, step, slot):
    return model(features(step, slot, (1, 32, 32))).square().mean()


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_gradients_and_inputs_that_share_memory(stage):
    job = Job(Aliasing, sgd, aliasing_loss)
    assert_same_run(run_on_ranks(with_dsbackend, job, stage, strict=True)[0], with_plain_torch(job, 2))


def save_swapped_weights(folder):
    engine = SGD.start(1)
    train(engine, SGD, steps=[0, 1])
    backups = {param: param.data for param in engine.parameters()}
    for param in backups:
        param.data = torch.zeros_like(param)
    engine.save_checkpoint(folder)
    for param, backup in backups.items():
        param.data = backup
    return train(engine, SGD, steps=[2, 3]).weights


def test_weights_swapped_out_for_a_save_come_back(tmp_path):
    torch.testing.assert_close(run_on_ranks(save_swapped_weights, tmp_path)[0], with_plain_torch(SGD, 2).weights)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), momentum=0.9)


def freeze_midway(stage, optimizer):
    job = Job(optimizer=optimizer, extra={"bf16": {"enabled": True}})
    engine = job.start(stage)
    before = train(engine, job, steps=[0]).weights
    engine.blocks[1].up.requires_grad_(False)
    after = train(engine, job, steps=[1, 2]).weights
    return [name for name in before if torch.equal(before[name], after[name])]


@pytest.mark.parametrize(("stage", "optimizer"), [(0, Job.optimizer), (3, Job.optimizer), (2, rmsprop)])
def test_a_layer_frozen_later_stops_moving(stage, optimizer):
    assert run_on_ranks(freeze_midway, stage, optimizer)[0] == ["blocks.1.up.weight", "blocks.1.up.bias"]


def losses_under_one_autocast():
    engine, losses = SGD.start(1), []
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            losses += train(engine, SGD, steps=[0]).losses[0].values()
    return losses


def test_an_autocast_around_the_loop_sees_new_weights():
    first, second = run_on_ranks(losses_under_one_autocast)[0]
    assert second < 0.9 * first


def count_reductions_and_hooks():
    engine, counts, seen = Job(Stack).start(0), [], []
    for param in engine.parameters():
        param.register_post_accumulate_grad_hook(lambda own: seen.append(own.grad is not None))
    for backward in (engine.backward, torch.Tensor.backward):
        with mock.patch.object(transport, "listeners", [listener := mock.Mock()]):
            backward(engine(features(0, 0).requires_grad_(), reentrant=True).mean())
        counts.append(listener.call_count)
        engine.step()
    return counts, seen


def test_a_plain_backward_through_checkpoints_reduces_once_and_hooks_see_gradients():
    assert run_on_ranks(count_reductions_and_hooks)[0] == ([3, 3], [True] * 36)


def interrupt_a_forward():
    engine = SGD.start(3)
    interrupting = engine.blocks[1].up.register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt))
    with interrupting, pytest.raises(KeyboardInterrupt):
        Job.loss(engine, 0, 0)
    return train(engine, SGD)


def test_training_goes_on_after_an_interrupted_forward():
    assert_same_run(run_on_ranks(interrupt_a_forward)[0], with_plain_torch(SGD, 2))


def gather_different_blocks():
    block = SGD.start(3).blocks[dist.get_rank()]
    with pytest.raises(CommunicationError, match=rf"diverged.*blocks\.{dist.get_rank()}"):
        zero.GatheredParameters(block.parameters()).__enter__()


def test_ranks_that_gather_different_parameters_are_told():
    run_on_ranks(gather_different_blocks)


def train_in_two_process_groups():
    for pause in (0, 1 + int(os.environ["RANK"])):
        time.sleep(pause)  # Until rank 0's old store has gone.
        dist.init_process_group(timeout=timedelta(seconds=20))
        run = train(SGD.start(2), SGD)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        dist.barrier(host.new_host_group(dist.group.WORLD))  # As beside NCCL.
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
        dist.destroy_process_group()
        gc.collect()
    return run


def test_the_process_group_can_be_made_again():
    with Ranks(2, timeout=None) as ranks:
        assert_same_run(ranks.run(train_in_two_process_groups, deadline=60)[0], with_plain_torch(SGD, 2))
