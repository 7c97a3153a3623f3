"""Train a small character model with DeepSpeed's engine API. Run it again and it resumes from its last checkpoint.

dsbackend run --num_gpus 2 examples/plain_loop/train.py --deepspeed_config examples/plain_loop/ds_config.json
"""

import argparse
from pydoc_data.topics import topics

import deepspeed
import torch
from torch import nn

TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
LENGTH, WIDTH = 64, 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, rows):
        hidden = self.characters(rows[:, :-1]) + self.positions(torch.arange(LENGTH, device=rows.device))
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, hidden.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), rows[:, 1:].flatten())


def micro_batch(engine, number):
    """It depends only on its number and the rank, so a resumed run sees what an uninterrupted one would."""
    generator = torch.Generator().manual_seed(number * engine.world_size + engine.global_rank)
    starts = torch.randint(len(TEXT) - LENGTH, (engine.train_micro_batch_size_per_gpu(), 1), generator=generator)
    return TEXT[starts + torch.arange(LENGTH + 1)].to(engine.device)


def main():
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--output_dir", default="out/plain_loop")
    parser.add_argument("--max_steps", type=int, default=100)
    parser.add_argument("--local_rank", type=int, default=-1, help="passed by the launcher")
    options = parser.parse_args()

    torch.manual_seed(0)
    engine, *_ = deepspeed.initialize(args=options, model=Model())
    engine.load_checkpoint(options.output_dir)  # Finds nothing the first time.
    accumulation = engine.gradient_accumulation_steps()
    for number in range(engine.global_steps * accumulation, options.max_steps * accumulation):
        loss = engine(micro_batch(engine, number))
        engine.backward(loss)
        engine.step()
        if engine.was_step_applied() and engine.global_steps % 20 == 0:
            engine.save_checkpoint(options.output_dir)
            if engine.global_rank == 0:
                print(f"step {engine.global_steps}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
