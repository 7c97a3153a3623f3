"""The Hugging Face Trainer, unmodified, against itself on DDP."""

import logging

import pytest
import torch

from tests.support.integration_ranks import (
    VOCAB,
    arguments,
    assert_same_training,
    auto_config,
    load_llama,
    outcome,
    run_client,
    save_llama,
    saved_weights,
    stage_of,
    token_dataset,
    token_rows,
)

slow = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    run_client(save_llama, tmp_path / "start")
    return tmp_path


def train(folder, name, config, resume=None, **options):
    from transformers import Trainer, TrainingArguments

    from dsbackend import logger

    records, handler = [], logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    args = arguments(TrainingArguments, folder / name, config, **options)
    # An epoch of 20 rows ends in the middle of an accumulation.
    data = {"train_dataset": token_dataset(20), "eval_dataset": token_dataset(8, seed=1)}
    trainer = Trainer(load_llama(folder / "start"), args, **data)
    trainer.train(resume_from_checkpoint=resume)
    result = outcome(trainer) | {"eval": trainer.evaluate()["eval_loss"], "best": trainer.state.best_global_step}
    trainer.save_model()
    logger.removeHandler(handler)
    warnings = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
    return result | {"warnings": warnings, "log": "\n".join(record.getMessage() for record in records)}


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        pytest.param(0, {}, marks=slow),
        pytest.param(1, {}, marks=slow),
        (2, {}),
        (3, {}),
        pytest.param(2, {"offload_optimizer": {"device": "cpu"}}, marks=slow),
        pytest.param(3, {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}, marks=slow),
    ],
)
def test_train_evaluate_save_and_resume(folder, stage, zero):
    config, saving = auto_config(stage, **zero), {"save_strategy": "steps", "save_steps": 2}
    expected = run_client(train, folder, "ddp", None)[0]
    ranks = run_client(train, folder, "whole", config, **saving)

    assert_same_training(ranks, expected, stage)
    assert ranks[0]["eval"] == pytest.approx(expected["eval"], rel=1e-4)
    assert ranks[0]["warnings"] == []
    assert f"is running: ZeRO stage {stage}" in ranks[0]["log"]
    torch.testing.assert_close(run_client(saved_weights, folder / "whole")[0], ranks[0]["weights"], rtol=0, atol=0)
    resumed = run_client(train, folder, "resumed", config, str(folder / "whole/checkpoint-2"), **saving)[0]
    torch.testing.assert_close(resumed["weights"], ranks[0]["weights"], rtol=0, atol=0)


def evaluate_and_train_twice(folder, config):
    from transformers import Trainer, TrainingArguments

    args = arguments(TrainingArguments, folder / "out", config, max_steps=2)
    trainer = Trainer(load_llama(folder / "start"), args, train_dataset=token_dataset(16))
    if config:  # After an evaluation the Trainer would not wrap the model in DDP.
        trainer.evaluate(token_dataset(4))
    trainer.train()
    trainer.optimizer = None  # With a config, the Trainer makes a new one for each run by itself.
    trainer.train()
    return outcome(trainer)


def test_train_follows_evaluate_and_itself(folder):
    expected = run_client(evaluate_and_train_twice, folder, None)[0]
    assert_same_training(run_client(evaluate_and_train_twice, folder, auto_config(3)), expected, 3)


def train_with_the_configs_optimizer(folder, evaluates_first):
    from transformers import Trainer, TrainingArguments

    schedule = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = auto_config(3) | {
        "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.5}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }
    args = arguments(TrainingArguments, folder / "out", config, max_steps=3)
    trainer = Trainer(load_llama(folder / "start"), args, train_dataset=token_dataset(16))
    if evaluates_first:
        trainer.evaluate(token_dataset(4))
    trainer.train()
    assert type(trainer.model_wrapped.basic_optimizer) is torch.optim.SGD
    return outcome(trainer)


def test_an_evaluation_keeps_the_configs_optimizer_and_schedule(folder):
    ours, expected = (run_client(train_with_the_configs_optimizer, folder, first)[0] for first in (True, False))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("optim", ["adafactor", "sgd", "paged_adamw_32bit", "adamw_8bit"])
def test_the_trainers_other_optimizers_train_and_resume(tmp_path, stage, optim):
    run_client(save_llama, tmp_path / "start", intermediate_size=160)  # bitsandbytes quantizes large tensors only.
    options = {"optim": optim, "save_strategy": "steps", "save_steps": 2}
    expected = run_client(train, tmp_path, "ddp", None, **options)[0]
    ranks = run_client(train, tmp_path, "whole", auto_config(stage), **options)
    assert_same_training(ranks, expected, stage)
    checkpoint = str(tmp_path / "whole/checkpoint-2")
    resumed = run_client(train, tmp_path, "resumed", auto_config(stage), checkpoint, **options)[0]
    torch.testing.assert_close(resumed["weights"], ranks[0]["weights"], rtol=0, atol=0)


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_compiled_model(folder, stage):
    expected = run_client(train, folder, "ddp", None)[0]
    ranks = run_client(train, folder, "whole", auto_config(stage), torch_compile_backend="aot_eager")
    assert_same_training(ranks, expected, stage)


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_the_best_model_is_restored(folder, stage):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}  # On noise it is lowest early.
    expected = run_client(train, folder, "ddp", None, **options)[0]
    ranks = run_client(train, folder, "whole", auto_config(stage), **options)
    assert ranks[0]["best"] == expected["best"] < 4
    assert_same_training(ranks, expected, stage)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
def test_gradient_checkpointing(folder, reentrant):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    expected = run_client(train, folder, "ddp", None)[0]
    assert_same_training(run_client(train, folder, "whole", auto_config(3), **options), expected, 3)


def grow_train_and_generate(folder, config):
    import deepspeed
    from transformers import Trainer, TrainingArguments

    args = arguments(TrainingArguments, folder / "out", config)
    model = load_llama(folder / "start")
    held = sum(param.numel() for param in model.parameters())
    model.resize_token_embeddings(VOCAB + 5)
    tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
    with deepspeed.zero.GatheredParameters(tables, modifier_rank=0), torch.no_grad():
        for table in tables:
            table[VOCAB:] = -table[10:15]
    trainer = Trainer(model, args, train_dataset=token_dataset(16))
    trainer.train()
    prompt = token_rows(2, seed=2)[args.process_index, None].to(args.device)
    tokens = model.eval().generate(prompt, max_new_tokens=3 + 2 * args.process_index, do_sample=False)
    return outcome(trainer) | {"held": held, "tokens": tokens.tolist()}


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=slow)])
def test_a_sharded_load_is_resized_trained_and_generates(tmp_path, tied):
    run_client(save_llama, tmp_path / "start", tie_word_embeddings=tied)
    expected = run_client(grow_train_and_generate, tmp_path, None)
    ranks = run_client(grow_train_and_generate, tmp_path, auto_config(3))
    assert_same_training(ranks, expected[0], 3)
    assert [result["held"] for result in ranks] == [0, 0]
    assert [result["tokens"] for result in ranks] == [result["tokens"] for result in expected]


def predict_then_train(folder, config):
    from transformers import Trainer, TrainingArguments

    args = arguments(TrainingArguments, folder / "out", config)
    trainer = Trainer(load_llama(folder / "start"), args, train_dataset=token_dataset(20))
    result = {"logits": trainer.predict(token_dataset(8)).predictions, "first stage": stage_of(trainer.model_wrapped)}
    trainer.model_wrapped = trainer.model  # Or the Trainer goes on with the engine that it is about to destroy.
    trainer.train()
    return result | outcome(trainer)


@slow
def test_an_engine_with_no_optimizer_is_followed_by_one_that_trains(folder):
    logits = run_client(predict_then_train, folder, None)[0]["logits"]
    expected = run_client(train, folder, "ddp", None)[0]  # After `predict` the Trainer would leave DDP out.
    ranks = run_client(predict_then_train, folder, auto_config(3))
    assert ranks[0]["first stage"] == 3
    torch.testing.assert_close(ranks[0]["logits"], logits)
    assert_same_training(ranks, expected, 3)


def translate(folder, config):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    T5ForConditionalGeneration(T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **sizes)).save_pretrained(folder)
    torch.distributed.barrier()
    args = arguments(Seq2SeqTrainingArguments, folder, config, predict_with_generate=True)
    model = T5ForConditionalGeneration.from_pretrained(folder, dropout_rate=0.0)
    trainer = Seq2SeqTrainer(model, args, train_dataset=token_dataset(16))
    trainer.train()
    tokens = trainer.predict(token_dataset(8, seed=1), max_length=6, num_beams=2).predictions
    return outcome(trainer) | {"tokens": tokens.tolist()}


@slow
def test_beam_search_in_the_seq2seq_trainer(tmp_path):
    expected = run_client(translate, tmp_path, None)[0]
    ranks = run_client(translate, tmp_path, auto_config(3))
    assert_same_training(ranks, expected, 3)
    assert ranks[0]["tokens"] == expected["tokens"]
