"""`merge` gives a folder that the client loads as it is. The oracle is the live model, or PEFT's own files."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import dsbackend
from dsbackend import checkpoint
from dsbackend.errors import CheckpointError, UsageError
from tests.support.integration_ranks import load_llama, run_client, save_llama, saved_weights, token_rows

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}


def with_value_head(model):
    wrapper = nn.ModuleDict({"pretrained_model": model, "v_head": nn.ModuleDict({"summary": nn.Linear(32, 1)})})
    wrapper.forward = model.__call__
    return wrapper


def train_and_merge_lora(folder, options, has_value_head):
    from peft import LoraConfig, PeftModel, get_peft_model

    save_llama(folder / "start", attention_bias=True, tie_word_embeddings=False)
    model = get_peft_model(load_llama(folder / "start"), LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    engine, *_ = dsbackend.initialize(model=with_value_head(model) if has_value_head else model, config=CONFIG)
    rows = token_rows(2)
    engine.backward(engine(input_ids=rows, labels=rows).loss)
    engine.step()
    engine.save_checkpoint(folder / "run", exclude_frozen_parameters=True)
    with torch.no_grad():
        expected = engine(input_ids=rows).logits
    with dsbackend.zero.GatheredParameters(engine.parameters()):
        if dist.get_rank() == 0:
            model.save_pretrained(folder / "peft", save_embedding_layers=False)
            if has_value_head:  # The checkpoint has no config of an adapter within a wrapper.
                model.peft_config["default"].save_pretrained(folder / "run")
            checkpoint.merge(folder / "run", folder / "merged", max_shard_size=100)
            loaded = PeftModel.from_pretrained(load_llama(folder / "start"), folder / "merged")
            torch.testing.assert_close(loaded(rows).logits, expected)


@pytest.mark.parametrize(
    ("options", "has_value_head"),
    [
        ({"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"], "bias": "all"}, False),
        ({"target_modules": ["q_proj"], "use_dora": True}, True),
    ],
)
def test_a_lora_run_gives_the_adapter_that_peft_saves(tmp_path, options, has_value_head):
    run_client(train_and_merge_lora, tmp_path, options, has_value_head)
    merged, expected = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("merged", "peft"))
    torch.testing.assert_close(merged, expected, rtol=0, atol=0)
    assert checkpoint.verify(tmp_path / "merged")["ok"]
    assert (tmp_path / "merged/value_head.safetensors").exists() == has_value_head


def save_on_every_rank(folder):
    expected = save_llama(folder / "start")
    engine, *_ = dsbackend.initialize(model=load_llama(folder / "start"), config=CONFIG)
    for name, options in (("told", {"is_main_process": dist.get_rank() == 0}), ("untold", {})):
        state_dict = engine._zero3_consolidated_16bit_state_dict()
        engine.module.save_pretrained(folder / name, state_dict=state_dict, **options)
        dist.barrier()
        torch.testing.assert_close(saved_weights(folder / name), expected, rtol=0, atol=0)
    del state_dict
    with pytest.raises(UsageError, match="partitioned"):
        engine.module.save_pretrained(folder / "refused")


def test_every_rank_may_call_save_pretrained_with_the_consolidated_weights(tmp_path):
    run_client(save_on_every_rank, tmp_path)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({key: torch.ones(2) for key in content}, folder / name)
        else:
            (folder / name).write_text(json.dumps(content))


def read(folder):
    return {
        str(path.relative_to(folder)): sorted(load_file(path))
        if path.suffix == ".safetensors"
        else json.loads(path.read_text())
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_the_tokenizer_is_copied_whole_and_replaces_another_only_by_force(tmp_path):
    model = {"model.safetensors": ["w"], "generation_config.json": {}}
    write(tmp_path / "run/checkpoint-2", model | {"trainer_state.json": {}})
    write(tmp_path / "run", {"tokenizer.json": "new", "notes.json": {}})
    write(tmp_path / "out", {"vocab.json": "old"})
    checkpoint.merge(tmp_path / "run/checkpoint-2", tmp_path / "out")
    assert read(tmp_path / "out") == model | {"vocab.json": "old"}
    checkpoint.merge(tmp_path / "run/checkpoint-2", tmp_path / "out", overwrite=True)
    assert read(tmp_path / "out") == model | {"tokenizer.json": "new"}


def test_an_adapter_is_not_left_to_hide_a_merged_model(tmp_path):
    write(tmp_path / "run", {"model.safetensors": ["w"]})
    write(tmp_path / "out", {"adapter_model.safetensors": ["a"], "adapter_config.json": {}})
    with pytest.raises(CheckpointError, match="adapter_model"):
        checkpoint.merge(tmp_path / "run", tmp_path / "out")
    checkpoint.merge(tmp_path / "run", tmp_path / "out", overwrite=True)
    assert read(tmp_path / "out") == {"model.safetensors": ["w"]}


def test_each_module_of_a_sentence_transformer_gets_its_folder(tmp_path):
    modules = [{"name": "0", "path": ""}, {"name": "1", "path": "1_Pooling"}, {"name": "2", "path": "2_Dense"}]
    settings = {"modules.json": modules, "1_Pooling/config.json": {}, "2_Dense/config.json": {}}
    write(tmp_path / "run", settings | {"model.safetensors": ["0.auto_model.embed.weight", "2.linear.weight"]})
    checkpoint.merge(tmp_path / "run", tmp_path / "out")
    weights = {"model.safetensors": ["embed.weight"], "2_Dense/model.safetensors": ["linear.weight"]}
    assert read(tmp_path / "out") == settings | weights

    write(tmp_path / "run", {"modules.json": [{"name": "2", "path": "../elsewhere"}]})
    with pytest.raises(CheckpointError, match="not a folder in its own"):
        checkpoint.merge(tmp_path / "run", tmp_path / "refused")
