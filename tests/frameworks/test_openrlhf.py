"""OpenRLHF's programs, which have no DDP to compare with, and its moving average.

Only what demands a GPU is replaced: flash_attn, and the calls of torch.cuda.
"""

from tests.frameworks import framework_jobs as jobs  # isort: skip

import os
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import datasets
import peft  # noqa: F401  These two must not find the flash_attn below.
import pytest
import torch
import transformers.trainer  # noqa: F401

from dsbackend import checkpoint
from tests.support.integration_ranks import weights

_FLASH_ATTN = ("flash_attn", "flash_attn.bert_padding", "flash_attn.utils", "flash_attn.utils.distributed")
sys.modules |= {name: MagicMock(__spec__=SimpleNamespace()) for name in _FLASH_ATTN}
from openrlhf.models import Actor  # noqa: E402
from openrlhf.utils.deepspeed import deepspeed as strategies  # noqa: E402

for name in _FLASH_ATTN:
    del sys.modules[name]
jobs.preload(__name__)


def use_the_cpu():
    torch.cuda.set_device = torch.cuda.synchronize = lambda *args: None
    torch.cuda.current_device = lambda: "cpu"
    make_mesh, map_rows = strategies.init_device_mesh, datasets.Dataset.map
    strategies.init_device_mesh = lambda _, *args, **kwargs: make_mesh("cpu", *args, **kwargs)
    datasets.Dataset.map = lambda *args, num_proc=None, **kwargs: map_rows(*args, **kwargs)  # It would fork 8 workers.


def run_program(program, start, rows, flags):
    use_the_cpu()
    keys = "--data.input_key prompt --data.output_key chosen" if program == "sft" else "--data.prompt_key prompt"
    words = f"""--local_rank {os.environ["RANK"]} {keys} --ds.attn_implementation sdpa --train.micro_batch_size 2
        --train.batch_size 8 --train.max_epochs 1 --adam.lr 1e-2 --adam.eps 1e-3 --data.max_len 96 --ckpt.output_dir out
        --ckpt.path ckpt --ckpt.save_steps 4 --ckpt.save_hf {flags}""".split()
    sys.argv = [program, "--model.model_name_or_path", start, "--data.dataset", rows, *words]
    runpy.run_module(f"openrlhf.cli.train_{program}", run_name="__main__")


@pytest.mark.parametrize(("program", "flags"), [("sft", ""), ("sft", "--ds.lora.rank 4"), ("dpo", "")])
def test_stage_3_trains_like_stage_0_and_merges(tmp_path, program, flags):
    start = jobs.save_model(tmp_path / "start")
    keys = ("prompt", "chosen", "rejected")
    rows = jobs.write_rows(tmp_path / "rows.jsonl", lambda i: {k: jobs.text(i + 40 * n) for n, k in enumerate(keys)})
    folders = [
        jobs.run_job(tmp_path / f"stage{stage}", run_program, program, start, rows, f"{flags} --ds.zero_stage {stage}")
        for stage in (0, 3)
    ]
    merged = [tmp_path / f"{folder.name}-merged" for folder in folders]
    for folder, out in zip(folders, merged, strict=True):
        checkpoint.merge(folder / "ckpt", out)
        jobs.assert_loads(out)
    expected, trained = map(jobs.saved_weights, merged)
    torch.testing.assert_close(trained, expected, rtol=0, atol=3e-3)  # It trains in bf16, and moves weights by 2e-2.
    if not flags:
        jobs.assert_merge_gives(folders[1] / "out", folders[1] / "ckpt", tmp_path / "merged")


def average_once(start):
    use_the_cpu()
    ds = SimpleNamespace(param_dtype="bf16", zero_stage=3, tensor_parallel_size=1, adam_offload=False)
    args = SimpleNamespace(ds=ds, train=SimpleNamespace(), local_rank=int(os.environ["RANK"]))
    strategy = strategies.DeepspeedStrategy(1, False, 1.0, 2, 4, 3, args)
    strategy.setup_distributed()
    config = strategy.get_ds_train_config()
    actor, average = Actor(start, "sdpa", ds_config=config), Actor(start, "sdpa", ds_config=config)
    adam = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
    settings = {"optim": "adam", "adam": adam, "lr_scheduler": "constant", "scheduler_steps": 4}
    actor, optimizer, scheduler = strategy.prepare((actor, settings))
    average = strategy.prepare(average)
    before = weights(average)

    ids = torch.randint(3, 259, (2, 12))
    strategy.backward(actor.model(ids, labels=ids).loss, actor, optimizer)
    strategy.optimizer_step(optimizer, actor, scheduler)
    strategy.moving_average(actor, average, 0.5, "cpu")
    expected = {name: (before[name] + value) / 2 for name, value in weights(actor).items()}
    assert max((expected[name] - before[name]).abs().max() for name in before) > 4e-3
    torch.testing.assert_close(weights(average), expected, rtol=2**-8, atol=1e-6)


def test_the_moving_average_moves_at_stage_3(tmp_path):
    jobs.run_job(tmp_path / "ours", average_once, jobs.save_model(tmp_path / "start"))
