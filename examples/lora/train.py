"""Train a LoRA adapter on a frozen base that is sharded as it loads. Needs transformers, accelerate and peft.

dsbackend run --num_gpus 2 examples/lora/train.py --deepspeed examples/lora/ds_config.json
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

TEXT = " ".join(" ".join(topics.values()).split())
LENGTH, NUM_HELD_OUT = 64, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--deepspeed", help="a DeepSpeed config")
    parser.add_argument("--output_dir", default="out/lora")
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
        max_steps=options.max_steps,
        learning_rate=2e-3,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=options.max_steps,
        eval_on_start=True,
        save_strategy="no",
        report_to="none",
    )
    set_seed(0)
    base = AutoModelForCausalLM.from_pretrained(options.model)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))

    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(TEXT, verbose=False)["input_ids"])
    pieces = [{"input_ids": piece, "labels": piece} for piece in tokens.split(LENGTH)[:-1]]
    trainer = Trainer(model, arguments, train_dataset=pieces[NUM_HELD_OUT:], eval_dataset=pieces[:NUM_HELD_OUT])
    trainer.train()
    before, after = (row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row)
    trainer.save_model()  # The adapter alone, which `PeftModel.from_pretrained` reads.
    if arguments.should_log:
        print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after. Saved in {options.output_dir}.")


if __name__ == "__main__":
    main()
