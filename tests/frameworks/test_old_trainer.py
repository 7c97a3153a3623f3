"""The Trainer, PEFT and TRL of earlier years."""

from tests.frameworks import framework_jobs as jobs  # isort: skip

import os

import datasets
import peft
import pytest
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

jobs.preload(__name__)
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # These Trainers cannot read their own rng_state.pth otherwise.
TRAINING = jobs.TRAINING | {"max_grad_norm": 0}  # Clipping would hide a loss that is divided twice.


def train(start, config, lora=False, resume=None, evaluates_first=False):
    args = TrainingArguments("out", deepspeed=config, **TRAINING)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(start), AutoTokenizer.from_pretrained(start)
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    rows = [dict.fromkeys(("input_ids", "labels"), tokenizer.encode(jobs.text(i))[:12]) for i in range(32)]
    trainer = Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
    if evaluates_first:
        trainer.evaluate(rows[:4])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()


def dpo(start, config):
    args = trl.DPOConfig("out", deepspeed=config, **TRAINING)
    if not config and transformers.__version__.startswith("4.46"):
        args.adam_epsilon *= 2  # On DDP it does not divide this loss by the two accumulation steps at all.
    rows = [{"prompt": jobs.text(i), "chosen": jobs.text(i + 40), "rejected": jobs.text(i + 80)} for i in range(32)]
    model, reference = (AutoModelForCausalLM.from_pretrained(start) for _ in range(2))
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": AutoTokenizer.from_pretrained(start)}
    trainer = trl.DPOTrainer(model, reference, args=args, **data)
    trainer.train()
    trainer.save_model()


@pytest.mark.parametrize(("stage", "lora"), [(1, False), (2, False), (3, False), (3, True)])
def test_it_accumulates_resumes_and_merges(tmp_path, stage, lora):
    start, config = jobs.save_model(tmp_path / "start"), jobs.write_config(tmp_path, stage)
    out = jobs.run_job(tmp_path / "ours", train, start, config, lora) / "out"
    jobs.assert_same_weights(out, jobs.run_job(tmp_path / "ddp", train, start, None, lora) / "out")
    resumed = jobs.run_job(tmp_path / "resumed", train, start, config, lora, str(out / "checkpoint-2"))
    jobs.assert_same_weights(resumed / "out", out)
    jobs.assert_merge_gives(out, out / "checkpoint-4", tmp_path / "merged")
    jobs.assert_loads(tmp_path / "merged")


def test_train_follows_evaluate(tmp_path):
    start = jobs.save_model(tmp_path / "start")
    ours = jobs.run_job(tmp_path / "ours", train, start, jobs.write_config(tmp_path, 3), evaluates_first=True)
    jobs.assert_same_weights(ours / "out", jobs.run_job(tmp_path / "ddp", train, start, None) / "out")


def test_dpo(tmp_path):
    start = jobs.save_model(tmp_path / "start")
    ours = jobs.run_job(tmp_path / "ours", dpo, start, jobs.write_config(tmp_path, 3))
    jobs.assert_same_weights(ours / "out", jobs.run_job(tmp_path / "ddp", dpo, start, None) / "out")
