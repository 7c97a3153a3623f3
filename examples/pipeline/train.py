"""Train a Llama-style model on a pipeline, and write it as a folder that `from_pretrained` loads.

    dsbackend run --num_gpus 2 examples/pipeline/train.py --deepspeed_config examples/pipeline/ds_config.json

Without --model, a tiny Llama learns the bytes of this file. With it, lower the config's learning rate.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import dsbackend
from dsbackend.checkpoint import merge

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", help="the name or folder of a pretrained model")
parser.add_argument("--text", type=Path, default=Path(__file__), help="a UTF-8 file to train on")
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
parser.add_argument("--stages", type=int, default=2)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", type=Path, default=Path("out/pipeline"))
parser.add_argument("--local_rank", type=int, help="set by the launcher")
args = dsbackend.add_config_arguments(parser).parse_args()

torch.manual_seed(0)
if args.model:
    model = AutoModelForCausalLM.from_pretrained(args.model)
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8-sig"))["input_ids"]
else:
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, **sizes))
    tokens = list(args.text.read_bytes())
if len(tokens) < args.length:
    parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
samples = torch.tensor(tokens).unfold(0, args.length, args.length)

module = dsbackend.pipe.from_causal_lm(model, num_stages=args.stages)
engine, *_ = dsbackend.initialize(args, module, training_data=TensorDataset(samples, samples))
for _ in range(args.steps):
    engine.train_batch()
engine.save_checkpoint(args.out / "checkpoint")

if engine.global_rank == 0:
    merge(args.out / "checkpoint", args.out / "model", overwrite=True)
    merged = AutoModelForCausalLM.from_pretrained(args.out / "model")
    print(f"{args.out / 'model'} has a loss of {merged(samples[:4], labels=samples[:4]).loss:.3f} on the first samples")
