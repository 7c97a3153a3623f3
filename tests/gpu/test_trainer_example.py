"""examples/trainer, script and config as they are, on two GPU ranks: ZeRO stage 3 in bf16."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.integration_ranks import run_client_on_gpu, stage_of

EXAMPLE = Path(__file__).parents[2] / "examples/trainer"
# WarmupDecayLR starts at zero, is stepped after each update, warms up over two steps and then decays to zero.
LEARNING_RATES = [2e-4 * share for share in (0, 0, 1, 1, 2 / 3)]


def save_small_model(folder):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    tokenizer = ByT5Tokenizer()
    sizes = {"vocab_size": len(tokenizer), "n_positions": 128, "n_layer": 2, "n_embd": 16, "n_head": 2}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, **tokens))
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)
    dist.barrier()


def run_example(folder):
    """Returns the batches that this rank trained on."""
    from transformers import Trainer

    save_small_model(folder / "start")
    flags = {"deepspeed": EXAMPLE / "ds_config.json", "model": folder / "start", "output_dir": folder / "end"}
    command = ["train.py", f"--max_steps={len(LEARNING_RATES)}", *(f"--{name}={at}" for name, at in flags.items())]
    spy = mock.patch.object(Trainer, "training_step", autospec=True, side_effect=Trainer.training_step)
    with mock.patch.object(sys, "argv", command), spy as training_step:
        runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
    engine = training_step.call_args.args[1]
    assert (stage_of(engine), engine.device.type, engine.bfloat16_enabled()) == (3, "cuda", True)
    return [call.args[2]["input_ids"].cpu() for call in training_step.call_args_list]


def error_of_the_update(folder, steps):
    """How far the saved model is from plain PyTorch's, as a share of how far that one moved."""
    from transformers import AutoModelForCausalLM

    def load(name):
        return AutoModelForCausalLM.from_pretrained(folder / name, dtype=torch.bfloat16).cuda()

    model, master = load("start"), load("start").float()
    optimizer = torch.optim.AdamW(master.parameters(), weight_decay=0.0)
    for rate, batches in zip(LEARNING_RATES, steps, strict=True):
        model.zero_grad()
        for tokens in batches:
            (model(input_ids=tokens.cuda(), labels=tokens.cuda()).loss / len(batches)).backward()
        for param, full in zip(model.parameters(), master.parameters(), strict=True):
            full.grad = param.grad.float()
        torch.nn.utils.clip_grad_norm_(master.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        model.load_state_dict(master.state_dict())
    start, got, want = (
        torch.nn.utils.parameters_to_vector(each.parameters()).float() for each in (load("start"), load("end"), model)
    )
    return ((got - want).norm() / (want - start).norm()).item()


@pytest.mark.gpu
def test_the_saved_model_is_that_of_a_plain_loop_on_the_same_batches(tmp_path):
    steps = list(zip(*run_client_on_gpu(run_example, tmp_path), strict=True))
    assert not any(torch.equal(*batches) for batches in steps)
    # A weight moves by only a few bf16 steps, so each flipped rounding counts. One wrong learning rate gives over 10%.
    assert max(run_client_on_gpu(error_of_the_update, tmp_path, steps)) < 0.05
