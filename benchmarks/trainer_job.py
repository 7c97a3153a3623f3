"""One rank of `benchmarks.trainer`: an ordinary Trainer script, which runs on whatever `import deepspeed` gives."""

import json
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from benchmarks.harness.measure import peak_host_memory

TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: dict[str, float] = {}

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.marks["first step"] = time.time()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.marks["last step"] = time.time()


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    has_gpu = torch.cuda.is_available()
    # On a GPU Accelerate makes this call. Without it DeepSpeed's zero.Init takes the job for one rank.
    deepspeed.init_distributed("nccl" if has_gpu else "gloo")
    arguments = TrainingArguments(
        output_dir=str(folder / "model"),
        deepspeed=job["config"],
        use_cpu=not has_gpu,
        bf16=True,
        per_device_train_batch_size=job["batch"],
        max_steps=job["steps"],
        learning_rate=1e-4,
        logging_steps=5,
        save_steps=job["steps"],
        report_to="none",
        disable_tqdm=True,
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(job["model"]), AutoTokenizer.from_pretrained(job["model"])
    tokens = torch.tensor(tokenizer(TEXT, verbose=False)["input_ids"])
    pieces = [{"input_ids": piece, "labels": piece} for piece in tokens.split(job["length"])[:-1]]
    clock = Clock()
    trainer = Trainer(model, arguments, train_dataset=pieces, callbacks=[clock])
    loss = trainer.train().training_loss
    trainer.save_model()

    is_ours = hasattr(deepspeed, "__dsbackend__")
    facts = {"contender": "dsbackend" if is_ours else "deepspeed", "loss": loss, "host peak": peak_host_memory()}
    (folder / f"rank{arguments.process_index}.json").write_text(json.dumps(facts | clock.marks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
