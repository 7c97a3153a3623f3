"""The checkpoint tool on the folders of real runs of the Hugging Face Trainer."""

import json
import os
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from dsbackend import checkpoint
from dsbackend.cli.checkpoint import checkpoint as tool
from dsbackend.errors import CheckpointError
from tests.support.integration_ranks import (
    _afresh,
    arguments,
    auto_config,
    load_llama,
    run_client,
    save_llama,
    token_dataset,
    weights,
)
from tests.support.real_deepspeed import run_on_real_deepspeed

# In the order in which the Trainer writes them, after the model's weights.
WRITTEN = ["global_step4", "latest", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth", "trainer_state.json"]


def train(start, out, config, resume=None, lora=False, **options):
    from transformers import Trainer, TrainingArguments

    model = load_llama(start)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    args = arguments(TrainingArguments, out, config, save_strategy="steps", save_steps=2, warmup_steps=3, **options)
    trainer = Trainer(model, args, train_dataset=token_dataset(32))
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return weights(trainer.model)


def invoke(*words):
    return CliRunner().invoke(tool, list(map(str, words)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    run_client(save_llama, folder / "start")
    return folder, run_client(train, folder / "start", folder / "run", auto_config(3))[0]


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0] / "run", tmp_path / "run")


def test_a_whole_run_verifies_and_its_newest_checkpoint_is_named(run):
    assert invoke("verify", run).exit_code == 0
    assert invoke("inspect", run).output.splitlines() == [
        *("checkpoint-2       can resume", "checkpoint-4       can resume", f"Resume from {run}/checkpoint-4")
    ]
    with pytest.raises(CheckpointError, match=r"output folder.*checkpoint-4"):
        checkpoint.merge(run, run / "merged")


@pytest.mark.parametrize(
    "lost", [*(WRITTEN[count:] for count in range(6)), *([name] for name in WRITTEN[:-1])], ids=str
)
def test_a_half_written_checkpoint_is_not_vouched_for(run, lost, tmp_path):
    for path in (run / "checkpoint-4" / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    for source in (run, run / "checkpoint-4"):
        result = invoke("verify", source)
        assert result.exit_code == 1
        assert lost[0].rstrip("4") in result.output
    assert checkpoint.inspect(run)["resume_from"] == str(run / "checkpoint-2")
    with pytest.raises(CheckpointError):
        checkpoint.split(run / "checkpoint-4", tmp_path / "out", 2)


@pytest.mark.parametrize("name", [*WRITTEN[2:], "model.safetensors", "config.json", "training_args.bin"])
def test_a_file_that_was_cut_short_is_named(run, name):
    path = run / "checkpoint-4" / name
    os.truncate(path, path.stat().st_size // 2)
    assert [str(path) in problem for problem in checkpoint.verify(path.parent)["problems"]] == [True]


def test_an_older_state_does_not_pass_for_the_newer(run):
    shutil.copytree(run / "checkpoint-2/global_step2", run / "checkpoint-4/global_step2")
    (run / "checkpoint-4/latest").write_text("global_step2")
    assert "two saves" in checkpoint.verify(run / "checkpoint-4")["problems"][0]


def test_a_split_checkpoint_resumes_as_it_is(trained, tmp_path):
    folder, expected = trained
    checkpoint.split(folder / "run/checkpoint-2", tmp_path / "checkpoint-2", 3, 1)
    assert checkpoint.verify(tmp_path)["ok"]
    resumed = run_client(train, folder / "start", tmp_path / "out", auto_config(2), tmp_path / "checkpoint-2")[0]
    torch.testing.assert_close(resumed, expected)


@pytest.mark.slow
def test_a_checkpoint_of_only_the_model_verifies_but_cannot_resume(trained, tmp_path):
    run_client(train, trained[0] / "start", tmp_path, auto_config(2), save_only_model=True)
    assert checkpoint.verify(tmp_path)["ok"]
    assert checkpoint.inspect(tmp_path)["resume_from"] is None


SCHEDULED = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "weight_decay": 0.0, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "lora", "sections"), [((3, 2, 3), False, {}), ((2, 3, 2), True, {}), ((3, 3, 1), False, SCHEDULED)]
)
def test_a_run_moves_between_the_backends_by_import_and_export(trained, stages, lora, sections, tmp_path):
    start, (first, second, third) = trained[0] / "start", (auto_config(stage) | sections for stage in stages)

    def on_deepspeed(*args):
        return run_on_real_deepspeed(_afresh, train, start, *args, lora=lora, max_steps=6)[0]

    expected = on_deepspeed(tmp_path / "theirs", first)
    assert invoke("import", tmp_path / "theirs/checkpoint-2", tmp_path / "imported").exit_code == 0
    run_client(train, start, tmp_path / "ours", second, tmp_path / "imported", lora=lora, max_steps=6)
    checkpoint.export_deepspeed(tmp_path / "ours/checkpoint-4", tmp_path / "exported", 2, stages[2])

    for name in ("theirs", "imported", "ours", "exported"):
        assert checkpoint.verify(tmp_path / name)["problems"] == []
    torch.testing.assert_close(on_deepspeed(tmp_path / "back", third, tmp_path / "exported"), expected)
    if lora:  # DeepSpeed has dropped the empty group from scheduler.pt.
        resumed = run_client(
            train, start, tmp_path / "on", second, tmp_path / "theirs/checkpoint-2", lora=True, max_steps=6
        )
        torch.testing.assert_close(resumed[0], expected)
    else:
        (merged,) = checkpoint.merge(tmp_path / "theirs/checkpoint-6", tmp_path / "merged")
        assert load_file(merged).keys() == {*expected, "lm_head.weight"}
        assert json.loads((merged.parent / "config.json").read_text())["model_type"] == "llama"
