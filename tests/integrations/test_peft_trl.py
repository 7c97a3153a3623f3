"""PEFT and TRL, unmodified, against themselves on DDP."""

import pytest
import torch
from safetensors.torch import load_file

import dsbackend
from tests.support.integration_ranks import (
    VOCAB,
    arguments,
    assert_same_training,
    auto_config,
    load_llama,
    outcome,
    run_client,
    save_llama,
    stage_of,
    token_dataset,
    token_rows,
    weights,
)
from tests.support.jobs import TinyModel

slow = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    run_client(save_llama, tmp_path / "start", hidden_size=64, intermediate_size=128)
    return tmp_path


def train_lora(folder, name, config, storage=None, resume=None, **lora):
    """`storage` is the dtype in which bitsandbytes keeps a 4-bit base."""
    import deepspeed
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig, Trainer, TrainingArguments

    options = {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
    args = arguments(TrainingArguments, folder / name, config, **options)
    quantization = storage and BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=storage
    )
    base = load_llama(folder / "start", quantization_config=quantization)
    model = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", modules_to_save=["model.norm"], **lora))
    torch.manual_seed(1)
    for param_name, param in model.named_parameters():
        if "lora_A" in param_name:
            with deepspeed.zero.GatheredParameters(param, modifier_rank=0), torch.no_grad():
                param.normal_(std=0.1)
    trainer = Trainer(model, args, train_dataset=token_dataset(20))
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    result = outcome(trainer)
    packed = [name for name, param in model.named_parameters() if hasattr(param, "quant_state")]
    result["weights"] = {name: values for name, values in result["weights"].items() if name not in packed}
    return result | {"num packed": len(packed)}


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        pytest.param(2, {}, marks=slow, id="2"),
        pytest.param(3, {}, id="3"),
        pytest.param(2, {"storage": torch.uint8}, marks=slow, id="2-4bit"),
        pytest.param(3, {"storage": torch.uint8}, id="3-4bit"),
        pytest.param(3, {"storage": torch.float32}, marks=slow, id="3-4bit-stored-as-float"),
        pytest.param(3, {"use_dora": True}, marks=slow, id="3-dora"),
    ],
)
def test_lora_trains_saves_and_resumes(folder, stage, options):
    config = auto_config(stage)
    expected = run_client(train_lora, folder, "ddp", None, **options)[0]
    ranks = run_client(train_lora, folder, "whole", config, **options)

    assert_same_training(ranks, expected, stage)
    assert ranks[0]["num packed"] == (14 if "storage" in options else 0)
    ours, theirs = (load_file(folder / name / "adapter_model.safetensors") for name in ("whole", "ddp"))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)
    resumed = run_client(train_lora, folder, "resumed", config, resume=str(folder / "whole/checkpoint-2"), **options)
    torch.testing.assert_close(resumed[0]["weights"], ranks[0]["weights"], rtol=0, atol=0)


def train_adapter(folder, config, kind, options):
    import deepspeed
    import peft
    from transformers import Trainer, TrainingArguments

    args = arguments(TrainingArguments, folder / "out", config, ddp_find_unused_parameters=True)
    model = peft.get_peft_model(load_llama(folder / "start"), getattr(peft, kind)(task_type="CAUSAL_LM", **options))
    torch.manual_seed(1)
    for param in (param for param in model.parameters() if param.requires_grad):
        with deepspeed.zero.GatheredParameters(param, modifier_rank=0), torch.no_grad():
            param.normal_(std=0.3)
    trainer = Trainer(model, args, train_dataset=token_dataset(16))
    trainer.train()
    return outcome(trainer)


@slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdaLoraConfig", {"init_r": 4, "target_r": 2, "total_step": 4}),
        ("IA3Config", {}),
        ("PrefixTuningConfig", {"num_virtual_tokens": 3}),
        ("PromptTuningConfig", {"num_virtual_tokens": 3}),
    ],
)
def test_other_adapters_at_stage_3(folder, kind, options):
    expected = run_client(train_adapter, folder, None, kind, options)[0]
    assert_same_training(run_client(train_adapter, folder, auto_config(3), kind, options), expected, 3)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, unk_token="2"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=core)
    fast.pad_token, fast.eos_token = "0", "1"
    return fast


def texts(count, seed):
    return [" " + " ".join(map(str, row[: 4 + i % 5].tolist())) for i, row in enumerate(token_rows(count, seed))]


def train_sft(folder, config):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    args = arguments(SFTConfig, folder / "out", config)
    data = Dataset.from_dict({"prompt": texts(16, 0), "completion": texts(16, 1)})
    trainer = SFTTrainer(str(folder / "start"), args, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    return outcome(trainer)


@slow
@pytest.mark.parametrize(("stage", "tied"), [(2, True), (3, True), (3, False)])
def test_sft_whose_loss_reads_the_output_weight_directly(tmp_path, stage, tied):
    run_client(save_llama, tmp_path / "start", tie_word_embeddings=tied)
    expected = run_client(train_sft, tmp_path, None)[0]
    assert_same_training(run_client(train_sft, tmp_path, auto_config(stage)), expected, stage)


def train_dpo(folder, config):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    args = arguments(DPOConfig, folder / "out", config, sync_ref_model=True, ref_model_sync_steps=2)
    data = Dataset.from_dict({"prompt": texts(16, 0), "chosen": texts(16, 1), "rejected": texts(16, 2)})
    policy, reference = load_llama(folder / "start"), load_llama(folder / "start")
    trainer = DPOTrainer(policy, reference, args, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    return outcome(trainer) | {"reference": weights(reference), "reference stage": stage_of(trainer.ref_model)}


@pytest.mark.parametrize("stage", [pytest.param(2, marks=slow), 3])
def test_dpo_with_a_second_engine_that_follows_the_first(folder, stage):
    expected = run_client(train_dpo, folder, None)[0]
    ranks = run_client(train_dpo, folder, auto_config(stage))
    assert_same_training(ranks, expected, stage)
    assert ranks[0]["reference stage"] == (3 if stage == 3 else 0)
    torch.testing.assert_close(ranks[0]["reference"], expected["reference"], rtol=1e-3, atol=2e-5)


def train_grpo(folder, config, **options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen = []

    def reward(completion_ids, **_):
        seen.append(completion_ids)
        torch.manual_seed(len(seen) + 100 * torch.distributed.get_rank())  # For the next samples.
        return [sum(ids) / 100 for ids in completion_ids]

    args = arguments(GRPOConfig, folder / "out", config, num_generations=2, max_completion_length=5, **options)
    data = Dataset.from_dict({"prompt": texts(16, 0)})
    trainer = GRPOTrainer(load_llama(folder / "start"), reward, args, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    return outcome(trainer) | {"completions": seen}


@slow
@pytest.mark.parametrize(("stage", "gathers"), [(2, True), (3, True), (3, False)])
def test_grpo_generates_inside_training(folder, stage, gathers):
    expected = run_client(train_grpo, folder, None)
    ranks = run_client(train_grpo, folder, auto_config(stage), ds3_gather_for_generation=gathers)
    assert [result["completions"] for result in ranks] == [result["completions"] for result in expected]
    assert_same_training(ranks, expected[0], stage)


def hashes_of_partitioned_models(seeds):
    import trl.trainer.dpo_trainer

    models = [TinyModel(seed) for seed in seeds]
    for model in models:
        dsbackend.zero.Init(module=model, dtype=torch.bfloat16)
    return [trl.trainer.dpo_trainer.hash_module(model) for model in models]


def test_trls_cache_key_depends_on_the_partitioned_weights():
    (first, same, other), on_other_rank = run_client(hashes_of_partitioned_models, [0, 0, 1])
    assert first == same == on_other_rank[0] != other
