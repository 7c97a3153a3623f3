"""The examples, started as their docstrings say, with the real DeepSpeed installed and with it absent."""

import re
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import run_command
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def python_without_deepspeed(tmp_path_factory):
    """A virtual environment of links to all of this one's packages but that one."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in (entry for source in site.getsitepackages() for entry in Path(source).glob("*")):
        if not entry.name.startswith("deepspeed") and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin/python"
    assert "No module named 'deepspeed'" in run_command([python, "-c", "import deepspeed"], folder)[1]
    return python


def launch(python, name, config_flag, folder, *flags):
    launcher = [python, "-m", "dsbackend", "run", "--num_gpus", 2, "--master_port", free_port()]
    script = [EXAMPLES / name / "train.py", config_flag, EXAMPLES / name / "ds_config.json", *flags]
    status, output = run_command([*launcher, *script], folder, deadline=300, HF_HUB_OFFLINE=1)
    assert status == 0, output
    return output


def test_the_plain_loop_learns_and_resumes(tmp_path, python_without_deepspeed):
    def losses(python, *flags):
        output = launch(python, "plain_loop", "--deepspeed_config", tmp_path, *flags)
        return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]

    whole = losses(sys.executable, "--output_dir=whole", "--max_steps=40")
    parts = [losses(python_without_deepspeed, f"--max_steps={steps}") for steps in (20, 40)]
    assert parts == [whole[:1], whole[1:]]
    assert whole[1] < 4  # A guess among 256 bytes scores 5.5.


def test_lora_learns_and_saves_a_whole_adapter(tmp_path, python_without_deepspeed):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    tokenizer = ByT5Tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_layer=2, n_embd=32, n_head=2)).save_pretrained(
        tmp_path / "base"
    )
    output = launch(python_without_deepspeed, "lora", "--deepspeed", tmp_path, "--model=base")
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", output).groups())
    assert after < before
    adapter = load_file(tmp_path / "out/lora/adapter_model.safetensors")
    assert len(adapter) == 16
    assert all(8 in matrix.shape and matrix.any() for matrix in adapter.values())
