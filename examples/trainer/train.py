"""Fine-tune distilgpt2 on a chapter of Python's manual. An ordinary Trainer script, with nothing of dsbackend in it.

dsbackend run --num_gpus 2 examples/trainer/train.py --deepspeed examples/trainer/ds_config.json
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ByT5Tokenizer,
    GPT2Config,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

TEXT = " ".join(topics["specialnames"].split())  # The chapter on special methods, which ships with Python.
LENGTH = 128


def load_pretrained(name):
    return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)


def make_small_model():
    tokenizer = ByT5Tokenizer()  # One token a byte, so it needs no files.
    end = tokenizer.eos_token_id
    config = GPT2Config(vocab_size=len(tokenizer), n_layer=4, n_embd=128, n_head=4, bos_token_id=end, eos_token_id=end)
    return AutoModelForCausalLM.from_config(config), tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--deepspeed", help="a DeepSpeed config")
    parser.add_argument("--output_dir", default="out/demo")
    parser.add_argument("--max_steps", type=int, default=30)
    parser.add_argument("--local_rank", type=int, help="passed by the launcher")
    options = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    # Before the model is loaded, so that at stage 3 it is sharded as it loads.
    arguments = TrainingArguments(
        output_dir=options.output_dir,
        deepspeed=options.deepspeed,
        use_cpu=not has_gpu,
        bf16=has_gpu and torch.cuda.is_bf16_supported(),
        per_device_train_batch_size=1,
        per_device_eval_batch_size=4,
        max_steps=options.max_steps,
        learning_rate=2e-4,
        warmup_steps=2,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=30,
        eval_on_start=True,
        save_strategy="no",
        report_to="none",
    )
    set_seed(0)
    try:
        model, tokenizer = load_pretrained(options.model)
    except OSError:
        if arguments.should_log:
            print(f"Cannot load {options.model} from the hub or from disk. Training a small fresh model instead.")
        model, tokenizer = make_small_model()

    tokens = torch.tensor(tokenizer(TEXT, verbose=False)["input_ids"])
    pieces = [{"input_ids": piece, "labels": piece} for piece in tokens.split(LENGTH)[:-1]]
    held_out = slice(None, None, len(pieces) // 7)
    eval_pieces = pieces[held_out]
    del pieces[held_out]

    trainer = Trainer(
        model,
        arguments,
        data_collator=default_data_collator,
        train_dataset=pieces,
        eval_dataset=eval_pieces,
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    if arguments.should_log:
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        print(f"Loss on held-out text: {losses[0]:.3f} before, {losses[-1]:.3f} after. Saved in {options.output_dir}.")


if __name__ == "__main__":
    main()
