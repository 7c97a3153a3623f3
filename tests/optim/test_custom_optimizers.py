"""Optimizers that user code has written, in the styles of the well-known ones."""

import pytest
import torch
import torch.distributed as dist
from torch.optim import Optimizer

from dsbackend.optim.own_methods import writing_methods
from dsbackend.optim.tensorwise import is_tensorwise
from dsbackend.utils import safe_get_full_optimizer_state
from tests.optim.scripts import BF16, FP16, OFFLOADED, Engine, adam, compare
from tests.support.jobs import Job, TinyModel
from tests.support.ranks import run_on_gpu, run_on_ranks


def members(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


class Ruled(Optimizer):
    """Normalizes the step of the tensors that it knows by identity, by name or by a mark in their state."""

    def __init__(self, model):
        super().__init__(model.named_parameters(), {"lr": 0.1})
        self.special = {model.blocks[0].up.weight}
        self.state[model.blocks[1].up.weight]["special"] = True

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for name, param in zip(group["param_names"], group["params"], strict=True):
            is_special = param in self.special or self.state[param].get("special") or name == "blocks.2.up.weight"
            param -= group["lr"] * param.grad / (param.grad.norm() / 3 if is_special else 1)


class Normalized(Optimizer):
    """Has a statistic over all parameters."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.3})

    @torch.no_grad()
    def step(self):
        norm = torch.stack([param.grad.norm() for param in members(self)]).norm()
        for param in members(self):
            state = self.state[param]
            state["momentum"] = 0.5 * state.get("momentum", 0) + param.grad / norm
            state["count"] = state.get("count", 0) + 1
            param.sub_(state["momentum"], alpha=self.param_groups[0]["lr"] / state["count"])


class Positional(Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for position, param in enumerate(members(self)):
            param -= param.grad * self.defaults["lr"] * position


class ScheduleFree(Optimizer):
    """Trains at a point between its iterate `z` and their average, and evaluates at the average."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.5, "count": 0, "is_training": True})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                z = self.state[param].setdefault("z", param.clone())
                param.lerp_(z, 1 / group["count"]).sub_(param.grad, alpha=group["lr"] / 2)
                z.sub_(param.grad, alpha=group["lr"])

    def train(self):
        self._switch(True, 0.5)

    def eval(self):
        self._switch(False, -1.0)

    def _switch(self, is_training, weight):
        for group in self.param_groups:
            if group["is_training"] != is_training:
                for param in group["params"]:
                    if "z" in self.state[param]:
                        param.data.lerp_(self.state[param]["z"], weight)
                group["is_training"] = is_training

    def num_elements(self):
        total = 0
        for param in members(self):
            total += param.numel()
        return total


class Wrapper(Optimizer):
    def __init__(self, model):
        self.base = adam(model.parameters())
        super().__init__(self.base.param_groups, {})


class Lookahead(Wrapper):
    def step(self):
        for param in members(self):
            self.state[param].setdefault("slow", param.data.clone())
        self.base.step()

    def sync(self):
        for param, state in self.state.items():
            if "slow" in state:
                param.data = state["slow"].lerp_(param.data, 0.5).clone()


class Sam(Wrapper):
    @torch.no_grad()
    def first_step(self):
        norm = torch.stack([param.grad.norm() for param in members(self)]).norm()
        for param in members(self):
            self.state[param]["offset"] = param.grad * 0.5 / norm
            param += self.state[param]["offset"]
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for param in members(self):
            param -= self.state[param].pop("offset")
        self.base.step()

    def step(self, closure):
        self.first_step()
        with torch.enable_grad():
            closure()
        self.second_step()


def train_and_resume(run, kind, folder):
    run.start(kind(run.model))
    run.train()
    run.resume(kind, folder)
    run.train()


def rules(stage, folder):
    for kind in (Ruled, Normalized, Positional):
        compare(train_and_resume, stage, kind, folder / kind.__name__)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_rules_by_identity_name_position_and_over_all_tensors_hold(stage, tmp_path):
    run_on_ranks(rules, stage, tmp_path)


def schedule_free(run):
    run.start(ScheduleFree(run.model))
    for _ in range(2):
        run.returned.train()
        run.train()
        if dist.get_rank() == 0:
            run.returned.num_elements()
        run.given.eval()


def lookahead(run):
    run.start(Lookahead(run.model))
    for _ in range(2):
        run.train(3)
        run.returned.sync()


def sam(run):
    run.start(Sam(run.model))
    run.backward()
    run.given.first_step()
    run.backward()
    run.returned.second_step()
    run.given.zero_grad()
    for optimizer in (run.given, run.returned):
        run.backward()
        optimizer.step(run.backward)
        optimizer.zero_grad()


def own_methods(stage, settings):
    for script in (schedule_free, lookahead, sam):
        compare(script, stage, **settings)


@pytest.mark.parametrize(("stage", "settings"), [(0, {}), (0, BF16), (1, FP16), (2, {}), (3, {})])
def test_an_optimizers_own_methods_work_on_the_masters(stage, settings):
    run_on_ranks(own_methods, stage, settings)


@pytest.mark.gpu
@pytest.mark.slow
def test_own_methods_work_on_offloaded_masters():
    run_on_gpu(own_methods, 3, OFFLOADED | BF16)


def state_by_rank(kind):
    run = Engine(Job(), 3)
    run.start(kind(run.model))
    run.train()
    name = "z" if kind is ScheduleFree else "momentum"
    full = safe_get_full_optimizer_state(run.model.head.bias, name)
    return [state[name].numel() for state in run.given.state.values()], full, run.given.state[run.model.head.bias][name]


def test_state_is_sharded_unless_the_optimizer_combines_its_parameters():
    total = sum(param.numel() for param in TinyModel().parameters())
    first, second = (sum(sizes) for sizes, *_ in run_on_ranks(state_by_rank, ScheduleFree))
    assert first + second == total
    assert 0 < first < total
    for sizes, full, own in run_on_ranks(state_by_rank, Normalized):
        assert sum(sizes) == total
        torch.testing.assert_close(full, own)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(Ruled, True), (ScheduleFree, True), (Lookahead, True), (Normalized, False), (Positional, False), (Sam, False)],
)
def test_trial_steps_tell_whether_tensors_may_be_shared_out_and_change_nothing(kind, expected):
    model = TinyModel()
    optimizer, generator = kind(model), torch.get_rng_state()
    before = repr(optimizer.state_dict())
    assert is_tensorwise(optimizer, torch.device("cpu")) is expected
    assert torch.equal(torch.get_rng_state(), generator)
    assert repr(optimizer.state_dict()) == before
    torch.testing.assert_close(model.state_dict(), TinyModel().state_dict(), rtol=0, atol=0)
    optimizer.is_tensorwise = not expected
    assert is_tensorwise(optimizer, torch.device("cpu")) is not expected


def test_only_methods_that_write_need_every_rank():
    found = {kind: {method.name for method in writing_methods(kind(TinyModel()))} for kind in (ScheduleFree, Sam)}
    assert found == {ScheduleFree: {"train", "eval", "_switch"}, Sam: {"first_step", "second_step"}}
