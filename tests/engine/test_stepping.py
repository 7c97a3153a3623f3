"""The ways in which programs drive a step: accumulation, overflow, loss scaling, schedulers and counters."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.errors import UsageError
from tests.support.jobs import (
    Job,
    TinyModel,
    sgd,
    slots_of_this_rank,
    train,
    whole_weights,
    with_plain_torch,
)
from tests.support.ranks import DEVICE, run_on_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed
from tests.support.strict import strict_transport

pytestmark = pytest.mark.gpu
every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
THREE = Job(optimizer=sgd, steps=3, accumulation=3, clipping=4.0)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-6)


def by_boundary(engine, losses):
    """Accelerate and the Trainer."""
    for number, loss in enumerate(losses):
        engine.set_gradient_accumulation_boundary(number == 2)
        engine.backward(loss() / 3, scale_wrt_gas=False)
    engine.step()
    engine.zero_grad()


def by_no_sync(engine, losses):
    with engine.no_sync():
        for loss in losses[:-1]:
            engine.backward(loss() / 3)
    engine.backward(losses[-1]() / 3)
    engine.step()


def stepping_in_no_sync(engine, losses):
    """transformers 4.46. After an epoch's shorter last window, even the step that updates is inside."""
    for loss in losses:
        with engine.no_sync():
            engine.backward(loss())
            engine.step()


def by_optimizer(engine, losses):
    """Lightning Fabric: the engine is told nothing, and never steps."""
    for loss in losses:
        engine.backward(loss() / 3)
    engine.optimizer.step()
    engine.optimizer.zero_grad()


def by_plain_backward(engine, losses):
    for loss in losses:
        loss().backward()
        engine.step()


def with_zero_grad_every_time(engine, losses):
    for loss in losses:
        engine.optimizer.zero_grad()
        engine.backward(loss())
        engine.step()


def unmanaged(engine, losses):
    for loss in losses:
        engine.backward(loss())
    engine.step()


def after_a_discarded_batch(engine, losses):
    engine.backward(100 * losses[0]())
    engine.zero_grad()
    by_no_sync(engine, losses)


def with_all_forwards_first(engine, losses):
    for loss in [loss() for loss in losses]:
        engine.backward(loss)
        engine.step()


def with_a_retained_graph(engine, losses):
    total = sum(loss() for loss in losses) / 6
    engine.backward(total, retain_graph=True)
    engine.backward(total)
    engine.step()


STYLES = {
    by_boundary: THREE,
    by_no_sync: replace(THREE, accumulation=1),
    stepping_in_no_sync: THREE,
    by_optimizer: replace(THREE, accumulation=1),
    by_plain_backward: THREE,
    with_zero_grad_every_time: THREE,
    unmanaged: replace(THREE, extra={"managed_gradient_accumulation": False}),
    after_a_discarded_batch: replace(THREE, accumulation=1),
    with_all_forwards_first: THREE,
    with_a_retained_graph: replace(THREE, accumulation=1),
}


def train_in_style(style, stage):
    with strict_transport():
        engine = STYLES[style].start(stage)
        for step in range(THREE.steps):
            style(engine, [lambda step=step, slot=slot: Job.loss(engine, step, slot) for slot in slots_of_this_rank(3)])
        return whole_weights(engine.module)


@every_stage
@pytest.mark.parametrize("style", STYLES)
def test_every_stepping_style_gives_one_large_batch(style, stage):
    for weights in run_on_ranks(train_in_style, style, stage):
        assert_close(weights, with_plain_torch(THREE, 2).weights)


class Sum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(5))

    def forward(self, factor):
        return self.weight.float().sum() * factor


def one_large_then_small(model, step, slot):
    return model(32 * (1.0 if slot < 2 else 2.0**-9))


def unit_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def master_after_one_step(job, stage):
    engine = job.start(stage)
    train(engine, job)
    return dsbackend.utils.safe_get_full_fp32_param(engine.module.weight).cpu()


@pytest.mark.parametrize(("stage", "asked"), [(0, "fp32"), (1, "fp32"), (2, None), (3, None)])
def test_small_bf16_gradients_are_not_lost_in_the_sum(stage, asked):
    extra = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": asked}, "communication_data_type": asked}
    job = Job(Sum, unit_sgd, one_large_then_small, steps=1, accumulation=32, extra=extra)
    assert_close(run_on_ranks(master_after_one_step, job, stage)[0], torch.full((5,), -1 - 31 / 512))


def poisoned_loss(model, step, slot):
    return Job.loss(model, step, slot) * (torch.nan if (step, slot) == (1, 1) else 1)


def skip_and_compare(stage, extra):
    job = Job(loss=poisoned_loss, extra={"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}, **extra})
    with strict_transport():
        engine = job.start(stage)
        run, clean = train(engine, job), train(job.start(stage), job, steps=[0, 2, 3])
    torch.testing.assert_close(run.weights, clean.weights, rtol=0, atol=0)
    assert run.norms[1] == torch.inf
    return engine.global_steps, engine.skipped_steps, engine.global_samples, engine.lr_scheduler.last_batch_iteration


@every_stage
@pytest.mark.parametrize("extra", [{}, {"bf16": {"enabled": True}}], ids=["fp32", "bf16"])
def test_a_nan_on_one_rank_skips_the_step_everywhere(stage, extra):
    assert run_on_ranks(skip_and_compare, stage, extra) == [(4, 1, 8, 2)] * 2


def loss_scales(stage, settings, is_real=False):
    backend = __import__("deepspeed") if is_real else dsbackend
    fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2, **settings}
    engine, scales = Job(extra={"fp16": fp16}).start(stage, backend), []
    for step, overflows in enumerate([0, 0, 0, 0, 1, 1, 1, 0, 1, 0, 0, 0, 0]):
        engine.backward(Job.loss(engine, step, 0) * (torch.inf if overflows else 1e-2))
        engine.step()
        scales.append((engine.optimizer.cur_scale, engine.was_step_applied()))
    return scales


@pytest.mark.skipif(DEVICE != "cpu", reason="the oracle is set up for the CPU")
@pytest.mark.parametrize("settings", [{}, {"hysteresis": 1}, {"consecutive_hysteresis": True}, {"loss_scale": 8}])
def test_the_loss_scale_follows_deepspeeds(settings):
    want = run_on_real_deepspeed(loss_scales, 2, settings, is_real=True)
    assert run_on_ranks(loss_scales, 2, settings) == run_on_ranks(loss_scales, 3, settings) == want


def under_autocast(model, step, slot):
    with torch.autocast(DEVICE, torch.bfloat16):
        return Job.loss(model, step, slot)


def train_job(job, stage):
    return train(job.start(stage), job).weights


@every_stage
def test_torch_autocast_equals_an_autocast_around_the_forward(stage):
    job = Job(optimizer=sgd, steps=1, extra={"torch_autocast": {"enabled": True, "dtype": "bfloat16"}})
    got = run_on_ranks(train_job, job, stage)[0]
    assert_close(got, with_plain_torch(replace(job, loss=under_autocast), 2).weights)
    assert not torch.allclose(got["head.bias"], with_plain_torch(job, 2).weights["head.bias"], rtol=1e-5, atol=1e-6)


def rates_and_weights(stage, bound_to):
    """The scheduler is the engine's own, or the program steps one that is bound to either optimizer."""
    model = TinyModel()
    original = sgd(model)

    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    scheduler = halving(original) if bound_to == "original" else None
    factory = halving if bound_to == "engine" else None
    engine, returned, _, _ = dsbackend.initialize(
        model=model, optimizer=original, lr_scheduler=factory, config=Job().config(stage)
    )
    scheduler = halving(returned) if bound_to == "returned" else scheduler
    for step in range(3):
        train(engine, Job(), steps=[step])
        if scheduler:
            scheduler.step()
    return engine.get_lr(), whole_weights(model)


@pytest.mark.parametrize("bound_to", ["engine", "original", "returned"])
def test_a_torch_scheduler_takes_effect_however_it_is_bound(bound_to):
    def scheduled(model):
        optimizer = sgd(model)
        optimizer.register_step_post_hook(lambda own, *_: own.param_groups[0].update(lr=own.param_groups[0]["lr"] / 2))
        return optimizer

    rates, weights = run_on_ranks(rates_and_weights, 3, bound_to)[0]
    assert rates == [0.05 / 8]
    assert_close(weights, with_plain_torch(Job(optimizer=scheduled, steps=3), 2).weights)


def clip_by_hand():
    engine = Job(optimizer=sgd).start(0)
    for step in range(4):
        engine.backward(Job.loss(engine, step, dist.get_rank()))
        torch.nn.utils.clip_grad_norm_(engine.parameters(), 1.0)
        engine.step()
    return whole_weights(engine.module)


def test_at_stage_0_the_averaged_gradient_can_be_edited_in_param_grad():
    assert_close(run_on_ranks(clip_by_hand)[1], with_plain_torch(Job(optimizer=sgd, clipping=1.0), 2).weights)


def reload_then_train(stage):
    job = Job(optimizer=sgd, extra={"bf16": {"enabled": True}})
    engine = replace(job, model=lambda: TinyModel(seed=5)).start(stage)
    engine.load_module_state_dict({"module": TinyModel().state_dict()})
    torch.testing.assert_close(train(engine, job).weights, train_job(job, stage), rtol=0, atol=0)


@every_stage
def test_weights_loaded_after_initialize_are_not_undone_by_the_masters(stage):
    run_on_ranks(reload_then_train, stage)


def misuse():
    engine = Job(accumulation=2, extra={"fp16": {"enabled": True, "loss_scale": 2}}).start(2)
    with pytest.raises(UsageError, match=r"one element, and got shape \[6, 19\]"):
        engine.backward(engine(torch.zeros(6, dtype=torch.long, device=DEVICE)))
    Job.loss(engine, 0, 0).backward()
    with pytest.raises(UsageError, match=r"engine\.scale"):
        engine.optimizer.step()


def test_calls_that_cannot_give_the_right_result_are_refused():
    run_on_ranks(misuse)
