"""8-bit optimizer state: ours, and that of the optimizers of bitsandbytes and torchao."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from dsbackend.errors import CheckpointError, UnsupportedError
from dsbackend.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from tests.support.jobs import VOCABULARY, Job, TinyModel, distance, sgd, train, with_plain_torch
from tests.support.ranks import run_on_gpu, run_on_ranks

EIGHT_BITS = {"dsbackend": {"optimizer_state": "8bit"}}


def moments(engine):
    names = ("exp_avg", "exp_avg_sq")
    return [safe_get_full_optimizer_state(param, name).float().cpu() for param in engine.parameters() for name in names]


def train_and_resume(job, stage, folder):
    """Returns the run without a break and the resumed one."""
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its update for each shape.
        engine = job.start(stage)
        train(engine, job, steps=[0, 1])
        engine.save_checkpoint(folder)
        unbroken = train(engine, job, steps=[2, 3])
        engine = job.start(stage)
        engine.load_checkpoint(folder)
        return unbroken, train(engine, job, steps=[2, 3])


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "place"), [(0, "none"), (3, "none"), (2, "cpu"), (3, "nvme")])
def test_it_trains_near_plain_torch_and_resumes_exactly(stage, place, tmp_path):
    job = Job(zero={"offload_optimizer": {"device": place, "nvme_path": str(tmp_path)}}, extra=EIGHT_BITS)
    unbroken, resumed = run_on_gpu(train_and_resume, job, stage, tmp_path / "saved")[0]
    assert distance(unbroken, resumed) == 0
    plain = with_plain_torch(job, 2)
    assert 0 < distance(unbroken, plain) < 0.05 * distance(with_plain_torch(job, 2, steps=[0]), plain)


def save(job, stage, folder):
    engine = job.start(stage)
    train(engine, job)
    engine.save_checkpoint(folder)
    shards = engine.optimizer.shards
    state_bytes = sum(buffer.nbytes for shard in shards for buffer in shard.state.values())
    return moments(engine), state_bytes / sum(shard.numel for shard in shards)


def load(job, stage, folder):
    engine = job.start(stage)
    engine.load_checkpoint(folder)
    return moments(engine)


def test_it_takes_17_bytes_for_8_parameters_and_loads_on_any_layout_with_or_without_the_key(tmp_path):
    saved, state_bytes = run_on_ranks(save, Job(extra=EIGHT_BITS), 3, tmp_path)[0]
    assert state_bytes == 17 / 8
    for job, stage, world in [(Job(extra=EIGHT_BITS), 1, 3), (Job(), 2, 2)]:
        torch.testing.assert_close(run_on_ranks(load, job, stage, tmp_path, world=world)[0], saved, rtol=0, atol=0)


def test_it_loads_full_precision_state(tmp_path):
    saved, _ = run_on_ranks(save, Job(), 2, tmp_path)[0]
    loaded = run_on_ranks(load, Job(extra=EIGHT_BITS), 3, tmp_path)[0]
    torch.testing.assert_close(loaded, saved, rtol=0.07, atol=1e-5)


def with_a_reset_moment(job):
    engine = job.start(2)
    train(engine, job)
    engine.optimizer.state[engine.embedding.weight]["exp_avg"].zero_()
    return moments(engine)[:2]


def test_an_edit_to_the_state_takes_effect():
    first, second = run_on_ranks(with_a_reset_moment, Job(extra=EIGHT_BITS))[0]
    assert not first.any() and second.all()


def moments_around_edits(job):
    """The gradients span 60 powers of ten. The new values would wipe out any others that shared their blocks."""
    engine = job.start(2)
    for param in engine.parameters():
        scales = torch.logspace(-45, 15, param.numel())[torch.randperm(param.numel())].view_as(param)
        param.register_hook(scales.to(param).mul)
    train(engine, job)
    edited = engine.blocks[1].norm.weight
    index = 2 * [param is edited for param in engine.parameters()].index(True)
    want = moments(engine)
    want[index].fill_(2.0**100)
    want[index + 1].fill_(2.0**100)
    engine.optimizer.state[edited]["exp_avg"].fill_(2.0**100)
    safe_set_full_optimizer_state(edited, torch.full_like(edited, 2.0**100), "exp_avg_sq")
    return moments(engine), want


def test_an_edit_changes_no_bit_of_another_parameters_state():
    got, want = run_on_ranks(moments_around_edits, Job(steps=2, extra=EIGHT_BITS))[0]
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def start_with_sgd():
    with pytest.raises(UnsupportedError, match="needs Adam or AdamW"):
        Job(optimizer=sgd, extra=EIGHT_BITS).start(2)


def test_another_optimizer_is_refused():
    run_on_ranks(start_with_sgd)


class Wide(TinyModel):
    """Both libraries quantize the state of tensors with 4,096 elements or more."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(VOCABULARY, 256), nn.Tanh(), nn.Linear(256, VOCABULARY))

    def forward(self, tokens):
        return self.wide(super().forward(tokens))


def of_bitsandbytes(model):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(model.parameters(), lr=0.01, eps=0.01)


def of_torchao(model):
    from torchao.optim import AdamW8bit

    return AdamW8bit(model.parameters(), lr=0.01, eps=0.01)


def resume_elsewhere(job, folder):
    with torch.compiler.set_stance("force_eager"):
        engine = replace(job, accumulation=2).start(1)
        engine.load_checkpoint(folder)
        return train(engine, replace(job, accumulation=2), steps=[2, 3])


def resume_with_adam(folder):
    with pytest.raises(CheckpointError, match="exp_avg"):
        Job(Wide, lambda model: torch.optim.AdamW(model.parameters())).start(2).load_checkpoint(folder)


@pytest.mark.parametrize("stage", [pytest.param(0, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("optimizer", [of_bitsandbytes, of_torchao])
def test_a_clients_8bit_optimizer_trains_and_resumes(optimizer, stage, tmp_path):
    scheduler = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.01}}
    job = Job(Wide, optimizer, extra={"scheduler": scheduler})
    unbroken, resumed = run_on_ranks(train_and_resume, job, stage, tmp_path)[0]
    assert distance(unbroken, resumed) == 0
    assert distance(unbroken, run_on_ranks(resume_elsewhere, job, tmp_path, world=1)[0]) < 1e-3
    with torch.compiler.set_stance("force_eager"):
        assert distance(unbroken, with_plain_torch(job, 2)) < 1e-3
    run_on_ranks(resume_with_adam, tmp_path)
