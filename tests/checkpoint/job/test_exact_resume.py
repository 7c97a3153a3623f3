"""A resume is the same run: within an accumulation window, in its random numbers, its rates and its buffers."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.zero_to_fp32 import load_state_dict_from_zero_checkpoint
from dsbackend.errors import CheckpointError
from dsbackend.optim.schedulers import WarmupLR
from dsbackend.pipe import PipelineModule
from tests.checkpoint.jobs import SLOTS, Job, Model, batch, plain_run, train, version_of, weights_of
from tests.support.ranks import DEVICE, run_on_ranks


def train_slots(engine, slots):
    """Micro-batches are numbered through the whole run, and dealt out to the ranks."""
    for number in slots[dist.get_rank() :: dist.get_world_size()]:
        engine.backward(engine(batch(*divmod(number, SLOTS)).to(DEVICE)))
        engine.step()


def save_within_a_window(job, path):
    engine = job.start(dsbackend)
    train_slots(engine, range(SLOTS + 4))
    engine.save_checkpoint(path)
    train_slots(engine, range(SLOTS + 4, 3 * SLOTS))
    engine.destroy()
    return weights_of(dsbackend, engine)


def finish_the_window(job, path):
    engine = job.start(dsbackend, Model(1))
    engine.load_checkpoint(path)
    engine.zero_grad()  # Programs do that before their loop.
    train_slots(engine, range(SLOTS + 4, 3 * SLOTS))
    assert (engine.global_steps, engine.global_samples) == (3, 3 * SLOTS * 5)
    return weights_of(dsbackend, engine)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "job",
    [
        Job(0, "bf16"),
        Job(1, "fp16"),
        Job(2, "bf16", zero={"offload_optimizer": {"device": "cpu"}}),
        Job(3, "bf16", extra={"dsbackend": {"async_checkpoint": True}}),
    ],
    ids=lambda job: f"{job.stage}-{job.precision}",
)
def test_a_save_within_a_window_resumes_bit_for_bit(job, tmp_path):
    expected = run_on_ranks(save_within_a_window, job, tmp_path)[0]
    torch.testing.assert_close(run_on_ranks(finish_the_window, job, tmp_path)[0], expected, rtol=0, atol=0)
    assert version_of(tmp_path) == 2


def start_a_new_window(path):
    engine = Job(1, extra={"gradient_accumulation_steps": 2}).start(dsbackend)
    with mock.patch("dsbackend.log.logger.warning") as warning:
        engine.load_checkpoint(path)
    assert dist.get_rank() or "after 2 of 3 micro-batches" in warning.call_args[0][0]
    assert not engine.is_gradient_accumulation_boundary()
    assert not dsbackend.utils.safe_get_full_grad(engine.module.gain)


def test_an_open_window_resumes_on_another_layout_with_the_same_batch(tmp_path):
    expected = plain_run(3)[0].state_dict()
    torch.testing.assert_close(run_on_ranks(save_within_a_window, Job(1), tmp_path / "saved")[0], expected)
    checkpoint.split(tmp_path / "saved", tmp_path / "split", world_size=3)
    torch.testing.assert_close(run_on_ranks(finish_the_window, Job(3), tmp_path / "split", world=1)[0], expected)
    run_on_ranks(start_a_new_window, tmp_path / "saved")


def seed_all(seed):
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)


def draw():
    return torch.rand(1).item() + random.random() + np.random.rand()


class Dropping(nn.Linear):
    def forward(self, x):
        self.drawn = draw()
        return super().forward(x).sum()


def start_seeded():
    seed_all(0)
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}}
    return dsbackend.initialize(model=Dropping(1, 1), config=config)[0]


def take_step(engine):
    engine.backward(engine(torch.ones(1, device=DEVICE)))
    engine.step()
    return engine.module.drawn


def shuffles_and_skips(path, steps):
    engine, data = start_seeded(), list(range(6))
    engine.load_checkpoint(path)
    random.shuffle(data)
    np.random.shuffle(data)
    loader = enumerate(DataLoader(data, shuffle=True))
    return engine, [(int(x), take_step(engine)) for step, x in loader if engine.global_steps <= step < steps]


def draws_each_batch(path, steps):
    engine = start_seeded()
    engine.load_checkpoint(path)
    return engine, [(draw(), take_step(engine)) for _ in range(engine.global_steps, steps)]


def seeds_each_step(path, steps):
    engine = start_seeded()
    engine.load_checkpoint(path)
    return engine, [seed_all(step) or take_step(engine) for step in range(engine.global_steps, steps)]


def restores_its_own(path, steps):
    """As the Trainer does, which then fetches a batch."""
    engine, own = start_seeded(), path / "rng_state.pth"
    engine.load_checkpoint(path)
    torch.randperm(9)
    if engine.global_steps:
        torch.set_rng_state(torch.load(own))
    drawn = [(torch.rand(1).item(), take_step(engine)) for _ in range(engine.global_steps, steps)]
    if steps == 3:
        torch.save(torch.get_rng_state(), own)
    return engine, drawn


def shuffles_each_epoch(path, steps):
    engine = start_seeded()
    engine.load_checkpoint(path)
    epochs = range(engine.global_steps // 3, steps // 3)
    return engine, [(int(x), take_step(engine)) for _ in epochs for x in DataLoader(range(3), shuffle=True)]


def permutes_each_epoch(path, steps):
    """Without a DataLoader nothing shows that an epoch has ended."""
    engine = start_seeded()
    engine.load_checkpoint(path)
    engine.restore_rng_state()
    epochs = range(engine.global_steps // 3, steps // 3)
    return engine, [(int(x), take_step(engine)) for _ in epochs for x in np.random.permutation(3)]


def permutes_and_skips(path, steps):
    engine = start_seeded()
    engine.load_checkpoint(path)
    return engine, [(int(x), take_step(engine)) for x in np.random.permutation(6)[engine.global_steps : steps]]


def samples_each_batch(path, steps):
    """It seeds after `initialize`, and Python's sampling rejects some of its draws."""
    engine = start_seeded()
    seed_all(7)
    engine.load_checkpoint(path)
    return engine, [(random.sample(range(65), 9), draw(), take_step(engine)) for _ in range(engine.global_steps, steps)]


def interrupt(script, path):
    expected = script(path, 6)[1]
    engine, before = script(path, 3)
    engine.save_checkpoint(path)
    script(path, 0)[0].save_checkpoint(path)  # A job that was stopped before its first step.
    assert before + script(path, 6)[1] == expected


@pytest.mark.parametrize(
    "script",
    [
        shuffles_and_skips,
        draws_each_batch,
        seeds_each_step,
        restores_its_own,
        shuffles_each_epoch,
        permutes_each_epoch,
        permutes_and_skips,
        samples_each_batch,
    ],
)
def test_a_resumed_script_gets_the_same_data_and_dropout(script, tmp_path):
    run_on_ranks(interrupt, script, tmp_path, world=1)


def shuffles_for_a_pipeline(path, steps):
    seed_all(0)
    module = PipelineModule([nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)], num_stages=1, loss_fn=nn.MSELoss())
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}}
    engine = dsbackend.initialize(model=module, config=config)[0]
    engine.load_checkpoint(path)
    batches = iter(DataLoader([(row, row) for row in torch.arange(32.0).view(8, 4)], sampler=torch.randperm(8)))
    for _ in range(engine.global_steps):
        next(batches)
    return engine, [engine.train_batch(batches).item() for _ in range(engine.global_steps, steps)]


def test_a_resumed_pipeline_gets_the_same_data_and_dropout(tmp_path):
    run_on_ranks(interrupt, shuffles_for_a_pipeline, tmp_path, world=1)


SCHEDULES = {
    "warmup": lambda optimizer: WarmupLR(optimizer, 0, optimizer.defaults["lr"], warmup_num_steps=8),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=10),
}


def load_one_of_optimizer_and_schedule(schedule, path):
    def start(lr):
        model = Model()
        optimizer = torch.optim.Adam(model.parameters(), lr)
        options = {"lr_scheduler": SCHEDULES[schedule], "config": Job(2).config() | {"gradient_accumulation_steps": 1}}
        return dsbackend.initialize(model=model, optimizer=optimizer, **options)[0]

    def settings(engine):
        found = []
        for step in range(3):
            engine.backward(engine(batch(step, 0).to(DEVICE)))
            found.append((engine.get_lr(), engine.get_mom()))
            engine.step()
        return found

    saver = start(0.01)
    settings(saver)
    saver.save_checkpoint(path)
    continued, without_optimizer, new_schedule, as_lightning = settings(saver), start(0.01), start(1e-4), start(0.01)

    without_optimizer.load_checkpoint(path, load_optimizer_states=False)
    assert settings(without_optimizer) == continued
    new_schedule.load_checkpoint(path, load_lr_scheduler_states=False)
    assert settings(new_schedule) == settings(start(1e-4))
    client_state = as_lightning.load_checkpoint(path, load_lr_scheduler_states=False)[1]
    as_lightning.lr_scheduler.load_state_dict(client_state["lr_scheduler"])
    assert settings(as_lightning) == continued


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rate_after_a_partial_load_is_the_schedules(schedule, tmp_path):
    run_on_ranks(load_one_of_optimizer_and_schedule, schedule, tmp_path, world=1)


def load_own_scheduler_without_the_empty_group(path):
    def start(num_empty):
        model = Model()
        optimizer = torch.optim.Adam([{"params": []}] * num_empty + [{"params": model.parameters()}], 0.01)
        config = Job(2).config() | {"gradient_accumulation_steps": 1}
        engine, optimizer, _, _ = dsbackend.initialize(model=model, optimizer=optimizer, config=config)
        return engine, lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)

    def rates(engine, scheduler):
        for step in range(3):
            engine.backward(engine(batch(step, 0).to(DEVICE)))
            engine.step()
            scheduler.step()
            yield engine.get_lr()[-1]

    saver, loader = start(0), start(1)
    list(rates(*saver))
    saver[0].save_checkpoint(path)
    loader[0].load_checkpoint(path)
    loader[1].load_state_dict(saver[1].state_dict())
    assert list(rates(*loader)) == list(rates(*saver))


def test_a_scheduler_that_the_script_loads_may_lack_the_empty_groups(tmp_path):
    run_on_ranks(load_own_scheduler_without_the_empty_group, tmp_path, world=1)


class WithOddBuffers(Model):
    def __init__(self, seed):
        super().__init__(seed)
        self.register_buffer("graph", (torch.rand(4, 4) > 0.5).float().to_sparse())
        self.register_buffer("hidden", torch.rand(3))
        self.observer, self.norm = PerChannelMinMaxObserver(), nn.BatchNorm1d(2, affine=False)

    def forward(self, tokens):
        self.observer(tokens[:, None].float())
        return super().forward(tokens)

    def state_dict(self, *args, **kwargs):
        return {name: value for name, value in super().state_dict(*args, **kwargs).items() if name != "hidden"}


def resume_odd_buffers(path):
    saver, loader = (Job(3).start(dsbackend, WithOddBuffers(seed)) for seed in (0, 1))
    train(saver, range(1))
    saver.save_checkpoint(path)
    loader.load_checkpoint(path)
    torch.testing.assert_close(dict(loader.named_buffers()), dict(saver.named_buffers()), rtol=0, atol=0)

    loader.module.norm = nn.BatchNorm1d(3, affine=False)
    with pytest.raises(CheckpointError, match=r"'norm\.running_mean' has the shape"):
        loader.load_checkpoint(path)


def test_sparse_hidden_and_growing_buffers_resume(tmp_path):
    run_on_ranks(resume_odd_buffers, tmp_path)


def convert_odd_buffers(path):
    saver = Job(3).start(dsbackend, WithOddBuffers(0))
    saver.save_checkpoint(path / "saved")
    (merged,) = checkpoint.merge(path / "saved", path / "merged")
    torch.testing.assert_close(load_file(merged)["graph"], saver.module.graph.to_dense().cpu())
    checkpoint.split(merged, path / "split", world_size=1)
    checkpoint.export_deepspeed(path / "saved", path / "exported", world_size=1, stage=2)
    plain = load_state_dict_from_zero_checkpoint(WithOddBuffers(1), path / "exported")
    torch.testing.assert_close(plain.graph, saver.module.graph.cpu())
    for name in ("split", "exported"):
        loader = Job(3).start(dsbackend, WithOddBuffers(1))
        loader.load_checkpoint(path / name)
        torch.testing.assert_close(dict(loader.named_buffers()), dict(saver.named_buffers()), rtol=0, atol=0)


def test_sparse_and_hidden_buffers_survive_merge_and_export(tmp_path):
    run_on_ranks(convert_odd_buffers, tmp_path, world=1)


def resume_uneven_buffers(path, sizes):
    def start(seed):
        model = Model(seed)
        model.register_buffer("seen", torch.zeros(1))
        model.register_buffer("mean", torch.zeros(2))
        return Job(2).start(dsbackend, model)

    saver, loader = start(0), start(1)
    saver.module.seen = torch.arange(sizes[dist.get_rank()], dtype=torch.float32, device=DEVICE) + dist.get_rank()
    saver.module.mean += dist.get_rank()
    saver.save_checkpoint(path)
    loader.load_checkpoint(path)
    torch.testing.assert_close(dict(loader.named_buffers()), dict(saver.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(2, 5), (0, 3), (1, 0)])
def test_each_rank_gets_its_buffers_back_whatever_their_shapes(sizes, tmp_path):
    run_on_ranks(resume_uneven_buffers, tmp_path, sizes)
    assert checkpoint.verify(tmp_path)["problems"] == []
    assert version_of(tmp_path) == 2
