"""Low precision, compiling and recomputation together, from a config file, under the Trainer and Accelerate."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from tests.blocks.jobs import FP8, build, loss_of, sgd, tokens, train_plain
from tests.blocks.test_compilation import counted_graphs
from tests.support.integration_ranks import (
    arguments,
    auto_config,
    load_llama,
    outcome,
    run_client,
    save_llama,
    stage_of,
    token_dataset,
    token_rows,
)

pytestmark = pytest.mark.slow

QUANTIZED = {f"zero_quantized_{what}": True for what in ("weights", "nontrainable_weights", "gradients")}
BLOCKS = {"compile": True, "recompute": "selective", "recompute_offload": True, "fused_kernels": True}


def load(folder, kind):
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig

    quantization = BitsAndBytesConfig(load_in_4bit=True) if kind == "qlora" else None
    model = load_llama(folder / "start", quantization_config=quantization)
    torch.manual_seed(1)
    return model if kind == "full" else get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))


def train(folder, name, kind, resume=None):
    from transformers import Trainer, TrainingArguments

    options = {"save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
    args = arguments(TrainingArguments, folder / name, str(folder / f"{name}.json"), **options)
    trainer = Trainer(load(folder, kind), args, train_dataset=token_dataset(20))
    with counted_graphs("aot_eager") as runs:
        trainer.train(resume_from_checkpoint=resume)
        num_graphs = len(runs)
        loss = trainer.evaluate(token_dataset(8))["eval_loss"]
        generated = trainer.model.generate(token_rows(1), max_new_tokens=3, min_new_tokens=3, pad_token_id=0)
    return outcome(trainer) | {"eval": loss, "generated": generated.shape[1], "graphs": num_graphs}


@pytest.mark.parametrize("kind", ["full", "lora", "qlora"])
def test_the_trainer_with_everything_evaluates_generates_and_resumes_with_or_without_it(tmp_path, kind):
    everything = auto_config(3, **QUANTIZED) | {"dsbackend": BLOCKS | {"optimizer_state": "8bit"}}
    everything |= FP8 if kind != "qlora" else {}
    for name, config in {"plain": auto_config(3), "all": everything, "again": everything}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    run_client(save_llama, tmp_path / "start", hidden_size=64, intermediate_size=128)
    plain, got = (run_client(train, tmp_path, name, kind)[0] for name in ("plain", "all"))
    checkpoint = str(tmp_path / "all/checkpoint-2")
    without, again = (run_client(train, tmp_path, name, kind, checkpoint)[0] for name in ("plain", "again"))

    assert (got["stage"], got["generated"], got["graphs"]) == (3, 12 + 3, 1)
    assert got["losses"] != plain["losses"]
    for result in (got, without):
        assert [*result["losses"], result["eval"]] == pytest.approx([*plain["losses"], plain["eval"]], rel=0.02)
    torch.testing.assert_close(again["weights"], got["weights"], rtol=0, atol=0, equal_nan=True)


def train_with_accelerate(stage):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState
    from accelerate.utils import AORecipeKwargs

    # Later, stage 3 would build them under zero.Init in bf16, which draws other weights.
    model, wanted = build(), train_plain(build(), [16] * 3)
    PartialState(cpu=True)
    recipe = AORecipeKwargs()
    recipe.config = replace(recipe.config, emulate=True)
    plugin = DeepSpeedPlugin(zero_stage=stage, gradient_clipping=0.0, zero3_init_flag=False)
    accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[recipe], deepspeed_plugin=plugin)
    engine, _, _ = accelerator.prepare(model, sgd(model), DataLoader(range(4), 2))
    losses = []
    for _ in range(3):
        losses.append((loss := loss_of(engine, tokens(16))).item())
        accelerator.backward(loss)
    return stage_of(engine), type(model.model.layers[1].mlp.up_proj).__name__, losses, wanted


@pytest.mark.parametrize("stage", [2, 3])
def test_accelerates_fp8(stage):
    found_stage, layer, got, wanted = run_client(train_with_accelerate, stage)[0]
    assert (found_stage, layer) == (stage, "Float8Linear")
    assert got == pytest.approx(wanted, rel=0.02)
    assert wanted[-1] < 0.95 * wanted[0]
