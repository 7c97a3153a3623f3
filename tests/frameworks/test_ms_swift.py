"""ms-swift's SFT and DPO, through the functions that its command line calls."""

from tests.frameworks import framework_jobs as jobs  # isort: skip

import pytest
from swift import rlhf_main, sft_main

jobs.preload(__name__)

FULL = {"tuner_type": "full"}
LORA = {"tuner_type": "lora", "lora_rank": 4, "lora_dropout": 0}


def chat(index):
    return [{"role": "user", "content": jobs.text(index)}, {"role": "assistant", "content": jobs.text(index + 40)}]


def train(settings):
    main = rlhf_main if "rlhf_type" in settings else sft_main
    main([str(word) for name, value in settings.items() for word in (f"--{name}", value)])


@pytest.mark.parametrize(
    ("stage", "options"), [(2, FULL), (3, LORA), (3, FULL | {"rlhf_type": "dpo"})], ids=["sft-2", "lora-3", "dpo-3"]
)
def test_it_trains_and_merges(tmp_path, stage, options):
    rejected = {"rejected_response": "no"} if "rlhf_type" in options else {}
    rows = jobs.write_rows(tmp_path / "rows.jsonl", lambda index: {"messages": chat(index), **rejected})
    model = {"model": jobs.save_model(tmp_path / "start"), "model_type": "llama", "torch_dtype": "float32"}
    local = {"use_hf": True, "check_model": False, "output_dir": "out", "add_version": False}
    data = {"dataset": rows, "template": "default", "dataloader_num_workers": 0}
    settings = jobs.TRAINING | model | local | data | {"fp16": False, "bf16": False} | options

    ours = jobs.run_job(tmp_path / "ours", train, settings | {"deepspeed": jobs.write_config(tmp_path, stage)})
    last = ours / "out/checkpoint-4"
    jobs.assert_same_weights(last, jobs.run_job(tmp_path / "ddp", train, settings) / "out/checkpoint-4")
    jobs.assert_merge_gives(last, last, tmp_path / "merged")
    jobs.assert_loads(tmp_path / "merged")
