"""What user code does to either optimizer object: edits to the state, step hooks, and the given one's methods."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from dsbackend.errors import UsageError
from dsbackend.optim.optimizers import FusedLamb
from tests.optim.scripts import BF16, FP16, HOST_AND_GPU, OFFLOADED, Engine, adam, compare
from tests.support.jobs import Job
from tests.support.ranks import run_on_ranks

every_stage = pytest.mark.parametrize("stage", range(4))


def replace_moments(optimizer, model):
    for state in optimizer.state.values():
        state["exp_avg"] = torch.full_like(state["exp_avg"], 0.01)
        state["exp_avg_sq"].data = state["exp_avg_sq"] * 4


def replace_data(optimizer, model):
    moment = optimizer.state[model.blocks[1].up.weight]["exp_avg"]
    moment.data = -moment


def replace_by_equal(optimizer, model):
    optimizer.state[model.head.bias]["step"] = optimizer.state[model.head.bias]["step"] + 0


def scale_moments(optimizer, model):
    optimizer.state[model.head.bias]["exp_avg"].mul_(-3)


def reset_steps(optimizer, model):
    optimizer.state[model.head.bias]["step"] *= 0
    optimizer.state[model.head.weight]["step"] = optimizer.state[model.head.weight]["step"] + 7


def give_full_tensor(optimizer, model):
    optimizer.state[model.head.bias]["exp_avg"] = torch.linspace(-1, 1, 19, device=model.head.bias.device)


def delete_entries(optimizer, model):
    del optimizer.state[model.head.weight]
    optimizer.state[model.head.bias].clear()
    optimizer.state[model.blocks[0].up.weight] = {}


def clear(optimizer, model):
    optimizer.state.clear()


def replace_the_dict(optimizer, model):
    optimizer.state = type(optimizer.state)(dict)


EDITS = (replace_moments, replace_data, replace_by_equal, scale_moments, reset_steps, give_full_tensor)
EDITS += (delete_entries, clear, replace_the_dict)


def edit_between_steps(run, kind, edits=EDITS):
    run.start(kind(run.model.parameters()))
    for number, edit in enumerate(edits):
        run.train()
        edit((run.given, run.returned)[number % 2], run.model)
    run.train()


def put_state_aside(run):
    run.start(adam(run.model.parameters()))
    run.train()
    aside = dict(run.given.state)
    run.given.state.clear()
    run.train()
    run.given.state.update(aside)
    run.train()
    saved = copy.deepcopy(run.given.state_dict())
    run.train()
    run.given.load_state_dict(saved)
    run.train()


def drop_momentum(optimizer, model):
    optimizer.state[model.head.weight]["momentum_buffer"] = None


def edit_state(stage, folder):
    compare(edit_between_steps, stage, adam)
    compare(edit_between_steps, stage, lambda params: torch.optim.RAdam(params, lr=0.03, eps=0.01))
    compare(edit_between_steps, stage, lambda params: FusedLamb(params, lr=0.01, eps=0.01))
    sgd = lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, dampening=0.5)  # noqa: E731
    compare(edit_between_steps, stage, sgd, (drop_momentum, delete_entries, clear))
    compare(put_state_aside, stage)
    if stage == 2:
        on_disk = {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}
        compare(edit_between_steps, stage, adam, zero=on_disk)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_edits_to_the_state_take_effect(stage, tmp_path):
    run_on_ranks(edit_state, stage, tmp_path)


def wrong_state():
    run = Engine(Job(**BF16), 2)
    run.start(adam(run.model.parameters()))
    run.train()
    before = copy.deepcopy(run.given.state_dict())
    run.given.load_state_dict(before)
    run.returned.update.after_move()
    torch.testing.assert_close(run.given.state_dict()["state"], before["state"], rtol=0, atol=0)
    run.given.state[run.model.head.bias]["exp_avg"] = torch.zeros(2, 2)
    with pytest.raises(UsageError, match=r"'exp_avg' .* was set to a tensor of shape \[2, 2\]"):
        run.train()


def test_state_is_loaded_unrounded_and_refused_in_a_wrong_shape():
    run_on_ranks(wrong_state)


def constrain_in_hooks(run, kind):
    blocks, calls = run.model.blocks, []

    def clamp(param):
        def hook(*_):
            param.data.clamp_(-0.05, 0.05)
            calls.append(param)
            if dist.get_rank() == 0:
                assert blocks[2].down.weight.abs().sum() > 0

        return hook

    run.given = kind(run.model.parameters())
    run.given.register_step_post_hook(clamp(blocks[0].up.weight))
    run.start(run.given)
    run.given.register_step_pre_hook(clamp(blocks[0].down.weight))
    run.returned.register_step_post_hook(clamp(blocks[1].up.weight))
    run.train(3)
    assert len(calls) == 9


def hooks_everywhere(stage):
    for settings in ({}, BF16, FP16, OFFLOADED | BF16)[: 4 if stage else 3]:
        compare(constrain_in_hooks, stage, adam, **settings)
    compare(constrain_in_hooks, stage, lambda params: FusedLamb(params, lr=0.01, eps=0.01))


@pytest.mark.parametrize("run_on", HOST_AND_GPU)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_step_hooks_write_to_the_models_weights(run_on, stage):
    run_on(hooks_everywhere, stage)


def step_the_given_optimizer(run, habit, kind):
    optimizer = run.start(kind(run.model.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for _ in range(4):
        run.backward()
        if not isinstance(run, Engine):
            run.step()
        for call in habit if isinstance(run, Engine) else ():
            {"engine": run.step, "step": optimizer.step, "zero_grad": optimizer.zero_grad}[call]()
        if run.count % run.job.accumulation == 0:
            scheduler.step()


def step_in_every_way(stage):
    for habit in (["step", "zero_grad"], ["engine", "step", "zero_grad"], ["step", "zero_grad", "engine"]):
        compare(step_the_given_optimizer, stage, habit, adam)
        compare(step_the_given_optimizer, stage, habit, torch.optim.Adadelta, accumulation=2)


@every_stage
def test_the_given_optimizers_step_updates_once_for_each_window(stage):
    run_on_ranks(step_in_every_way, stage)


def copy_and_destroy():
    run = Engine(Job(), 0)
    optimizer = run.start(torch.optim.SGD(run.model.parameters(), lr=0.1))
    run.backward()
    before = run.model.head.bias.clone()
    pickle.loads(pickle.dumps(optimizer)).step()
    assert torch.equal(run.model.head.bias, before)
    run.engine.destroy()
    run.model.head.bias.grad = torch.ones_like(before)
    optimizer.step()
    torch.testing.assert_close(run.model.head.bias, before - 0.1)


def test_a_copy_of_the_given_optimizer_and_one_without_an_engine_are_plain():
    run_on_ranks(copy_and_destroy)
