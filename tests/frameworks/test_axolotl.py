"""axolotl, through the function that its command line calls."""

from tests.frameworks import framework_jobs as jobs  # isort: skip

import json
from pathlib import Path

import axolotl.train  # noqa: F401
import pytest
from accelerate import PartialState
from axolotl.cli.args import TrainerCliArgs
from axolotl.cli.config import load_cfg
from axolotl.cli.train import do_train
from transformers import TrainingArguments

jobs.preload(__name__)

LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0, "lora_target_linear": True}
# Its own LoRA kernels need a GPU.
LORA |= dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel"), False)


def use_the_cpu():
    """axolotl has no setting for it, and ACCELERATE_USE_CPU would switch DeepSpeed off."""
    finish = TrainingArguments.__post_init__

    def finish_on_the_cpu(args):
        args.use_cpu = True
        finish(args)

    TrainingArguments.__post_init__ = finish_on_the_cpu
    PartialState(cpu=True)


def train(settings):
    use_the_cpu()
    Path("job.yaml").write_text(json.dumps(settings))
    config = load_cfg("job.yaml")
    config.device_map = None  # On several ranks it takes a GPU for granted.
    do_train(config, TrainerCliArgs())


@pytest.mark.parametrize(("stage", "options"), [(2, {}), (3, {}), (3, LORA)], ids=["sft-2", "sft-3", "lora-3"])
def test_it_trains_and_merges(tmp_path, stage, options):
    rows = jobs.write_rows(tmp_path / "rows.jsonl", lambda index: {"text": jobs.text(index)})
    data = {"datasets": [{"path": rows, "type": "completion"}], "dataset_num_proc": 1, "sequence_len": 32}
    data |= {"dataset_prepared_path": str(tmp_path / "prepared"), "dataloader_num_workers": 0}
    shared = ("gradient_accumulation_steps", "max_steps", "save_steps", "learning_rate", "adam_epsilon")
    training = {name: jobs.TRAINING[name] for name in shared} | {"micro_batch_size": 2, "optimizer": "adamw_torch"}
    model = {"base_model": jobs.save_model(tmp_path / "start"), "bf16": False, "fp16": False, "float32": True}
    settings = data | training | model | {"output_dir": "out", "ddp_backend": "gloo", "seed": 1} | options

    out = jobs.run_job(tmp_path / "ours", train, settings | {"deepspeed": jobs.write_config(tmp_path, stage)}) / "out"
    jobs.assert_same_weights(out, jobs.run_job(tmp_path / "ddp", train, settings) / "out")
    jobs.assert_merge_gives(out, out / "checkpoint-4", tmp_path / "merged")
    jobs.assert_loads(tmp_path / "merged")
