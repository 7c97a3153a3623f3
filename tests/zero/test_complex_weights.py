"""Complex parameters train, resume and merge as they are."""

from functools import partial

import pytest
import torch
from torch import nn

from dsbackend.checkpoint.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from dsbackend.utils import safe_get_full_fp32_param
from tests.support.jobs import VOCABULARY, Job, TinyModel, cross_entropy, slots_of_this_rank
from tests.support.ranks import DEVICE, run_on_ranks

pytestmark = pytest.mark.gpu

HOST = {"device": "cpu"}


class Filtered(TinyModel):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(6, VOCABULARY, dtype=torch.complex64))

    def forward(self, tokens):
        return torch.fft.ifft(torch.fft.fft(super().forward(tokens).float()) * self.filter).real


def made(kind, model):
    options = {"momentum": 0.9} if kind is torch.optim.SGD else {"eps": 0.01}
    return kind(model.parameters(), lr=0.02, weight_decay=0.1, **options)


def plain_filter(job):
    model = job.model().to(DEVICE)
    optimizer, num_slots = job.optimizer(model), 2 * job.accumulation
    for step in range(job.steps):
        optimizer.zero_grad()
        (sum(cross_entropy(model, step, slot) for slot in range(num_slots)) / num_slots).backward()
        nn.utils.clip_grad_norm_(model.parameters(), job.clipping)
        optimizer.step()
    return model.filter.detach().cpu()


def train_resuming_each_step(job, stage, folder):
    for step in range(job.steps):
        engine = job.start(stage)
        if step:
            engine.load_checkpoint(folder)
        for slot in slots_of_this_rank(job.accumulation):
            engine.backward(cross_entropy(engine, step, slot))
            engine.step()
        engine.save_checkpoint(folder)
    return safe_get_full_fp32_param(engine.filter).cpu()


@pytest.mark.parametrize(
    ("stage", "kind", "zero", "extra"),
    [
        (0, torch.optim.AdamW, {}, {}),
        (1, torch.optim.Adagrad, {}, {"communication_data_type": "fp32", "data_types": {"grad_accum_dtype": "fp32"}}),
        (2, torch.optim.SGD, {"offload_optimizer": HOST}, {}),
        (2, torch.optim.RMSprop, {}, {}),
        (3, torch.optim.Adam, {}, {}),
        (3, torch.optim.AdamW, {"offload_param": HOST}, {"bf16": {"enabled": True}}),
    ],
)
def test_a_complex_weight_trains_as_in_plain_torch(stage, kind, zero, extra, tmp_path):
    job = Job(Filtered, partial(made, kind), steps=2, accumulation=2, clipping=0.5, zero=zero, extra=extra)
    got = run_on_ranks(train_resuming_each_step, job, stage, tmp_path)[0]
    torch.testing.assert_close(got, plain_filter(job), rtol=0, atol=1e-3 if "bf16" in extra else 2e-6)
    assert torch.equal(get_fp32_state_dict_from_zero_checkpoint(tmp_path)["filter"], got)
