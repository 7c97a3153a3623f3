"""A checkpoint holds all that an optimizer's own `state_dict()` does. The oracle is one process of plain PyTorch."""

import pytest
import torch
from torch.optim import SGD, Adam, Optimizer

import dsbackend
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import ADAM, SLOTS, Job, Model, batch, train, version_of, weights_of
from tests.support.ranks import run_on_gpu, run_on_ranks


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


class Joined(Optimizer):
    """Its parts have groups of their own."""

    def __init__(self, model):
        super().__init__(trained(model), {"lr": 0.0})
        matrices, others = ([p for p in trained(model) if (p.dim() == 2) == wanted] for wanted in (True, False))
        self.parts = [SGD([{"params": matrices}], lr=0.1, momentum=0.9), Adam([{"params": others}], **ADAM)]

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, saved):
        for part, own in zip(self.parts, saved["parts"], strict=True):
            part.load_state_dict(own)


class Lookahead(Optimizer):
    """It skips Optimizer's constructor, and has state for each parameter and a count besides the inner state."""

    def __init__(self, model):
        self.inner, self.state, self.count = Adam(trained(model), **ADAM), {}, 0
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for param in self.param_groups[0]["params"] if self.count % 2 else ():
            slow = self.state.setdefault(param, {"slow": param.clone()})["slow"]
            param.copy_(slow.lerp_(param, 0.5))

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])
        self.count = saved["count"]


class Decaying(Optimizer):
    """Counts beside the parameters, in its group, and in an integer tensor for each parameter."""

    def __init__(self, model):
        super().__init__(trained(model), {"lr": 0.5})
        self.state["count"] = 1

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self.state["count"] += 1
        scale = group.setdefault("sums", torch.zeros(2)[0]).add_(1).sqrt() * self.state["count"]
        for param in group["params"]:
            step = self.state[param].setdefault("step", torch.tensor(0)).add_(1)
            param -= group["lr"] * param.grad / scale / step.item()


class Listing(Optimizer):
    """Keeps its momenta in a list."""

    def __init__(self, model):
        super().__init__(trained(model), {"lr": 0.1})
        self.momenta = []

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        self.momenta = self.momenta or [torch.zeros_like(param) for param in params]
        for param, momentum in zip(params, self.momenta, strict=True):
            param -= 0.1 * momentum.mul_(0.9).add_(param.grad)

    def state_dict(self):
        return super().state_dict() | {"momenta": self.momenta}

    def load_state_dict(self, saved):
        self.momenta = saved["momenta"]


def resume_for_a_step(build, stage, step, path):
    engine = Job(stage, seed=step).start(dsbackend, optimizer=build)
    groups = list(engine.optimizer.param_groups)
    engine.load_checkpoint(path)
    assert all(now is before for now, before in zip(engine.optimizer.param_groups, groups, strict=True))
    train(engine, [step])
    engine.save_checkpoint(path)
    return weights_of(dsbackend, engine)


def assert_resumes(build, layouts, path):
    model = Model()
    optimizer = build(model)
    for step, (world, stage) in enumerate(layouts):
        weights = run_on_ranks(resume_for_a_step, build, stage, step, path, world=world)[0]
        optimizer.zero_grad()
        (sum(model(batch(step, slot)) for slot in range(SLOTS)) / SLOTS).backward()
        optimizer.step()
    torch.testing.assert_close(weights, model.state_dict())
    assert version_of(path) == 2


@pytest.mark.parametrize("build", [Joined, Lookahead, Decaying])
def test_wrapped_optimizers_and_their_counts_resume_on_any_layout(build, tmp_path):
    assert_resumes(build, [(2, 2), (1, 0), (2, 3), (2, 0)], tmp_path)


def copy_by_state_dict():
    first, second = (Job(2).start(dsbackend, optimizer=Lookahead) for _ in range(2))
    train(first, range(1))
    second.module.load_state_dict(first.module.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert train(second, range(1, 4)) == train(first, range(1, 4))


def test_the_engines_optimizer_has_the_same_in_its_state_dict():
    run_on_ranks(copy_by_state_dict)


def load_elsewhere(path):
    with pytest.raises(CheckpointError, match="only on the layout that saved it"):
        Job(0).start(dsbackend, optimizer=Listing).load_checkpoint(path)


def test_tensors_beside_the_parameters_resume_on_the_same_layout_only(tmp_path):
    assert_resumes(Listing, [(2, 2)] * 3, tmp_path)
    run_on_ranks(load_elsewhere, tmp_path)


def resume_on_the_device(name, options, path):
    def start(seed):
        return Job(2, seed=seed).start(dsbackend, optimizer=lambda m: getattr(torch.optim, name)(trained(m), **options))

    saver, loader = start(0), start(1)
    train(saver, range(1))
    saver.save_checkpoint(path)
    loader.load_checkpoint(path)
    assert train(loader, range(1, 3)) == train(saver, range(1, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"amsgrad": True, "fused": True}), ("RMSprop", {"capturable": True})]
)
def test_optimizers_that_count_steps_on_the_device_resume(name, options, tmp_path):
    run_on_gpu(resume_on_the_device, name, options, tmp_path)
    assert version_of(tmp_path) == 1
