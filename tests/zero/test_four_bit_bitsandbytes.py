"""A frozen base of bitsandbytes' 4-bit weights is sharded as untouched bytes, and trains as it does in one process."""

from functools import partial

import pytest
import torch

from dsbackend.checkpoint.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from tests.support import four_bit_jobs as jobs
from tests.support.ranks import run_on_ranks

slow = pytest.mark.slow


def layer(storage=torch.uint8, nested=True, **options):
    return partial(jobs.bitsandbytes_layer, storage=storage, nested=nested, **options)


@pytest.mark.parametrize(
    ("make_layer", "stage"),
    [
        pytest.param(layer(), 2, id="stage 2", marks=slow),
        pytest.param(layer(), 3, id="uint8"),
        pytest.param(layer(torch.bfloat16, nested=False), 3, id="bf16"),
        pytest.param(layer(torch.float16), 3, id="fp16", marks=slow),
        pytest.param(layer(torch.float32, nested=False), 3, id="fp32", marks=slow),
        pytest.param(layer(is_packed=False), 3, id="not yet packed"),
    ],
)
def test_training(make_layer, stage):
    run_on_ranks(jobs.check_training, make_layer, stage)


def test_training_from_disk(tmp_path):
    on_disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    run_on_ranks(jobs.check_training, layer(torch.bfloat16), offload_param=on_disk)


def test_a_forward_keeps_nothing_gathered():
    run_on_ranks(jobs.check_forward_keeps_nothing_gathered, layer())


def test_resuming_at_another_stage_and_back(tmp_path):
    run_on_ranks(jobs.check_resuming, layer(torch.bfloat16), tmp_path, 1)


def test_exports_copies_and_new_engines(tmp_path):
    run_on_ranks(jobs.check_user_code, layer(), tmp_path)


def save(make_layer, folder):
    jobs.start(jobs.build(make_layer)).save_checkpoint(folder)


def test_merging_to_fp32_does_not_cast_the_bytes(tmp_path):
    run_on_ranks(save, layer(torch.bfloat16), tmp_path)
    merged = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    for name, values in jobs.build(layer(torch.bfloat16)).state_dict().items():
        assert torch.equal(merged[name].view(torch.uint8), values.view(torch.uint8)), name
