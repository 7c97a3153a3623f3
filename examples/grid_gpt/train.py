"""Train a small GPT with 1D, 2D, 2.5D or 3D tensor parallelism. Run it again, in any mode, and it resumes.

CONFIG="--deepspeed_config examples/grid_gpt/ds_config.json"
dsbackend run --num_gpus 4 examples/grid_gpt/train.py $CONFIG --mode 2d --max_steps 20
dsbackend run --num_gpus 8 examples/grid_gpt/train.py $CONFIG --mode 2.5d --depth 2 --max_steps 40
dsbackend run --num_gpus 8 examples/grid_gpt/train.py $CONFIG --mode 3d --max_steps 60
dsbackend run --num_gpus 4 examples/grid_gpt/train.py $CONFIG --mode 1d --max_steps 80
"""

import argparse
from pydoc_data.topics import topics

import torch
from model import GPT, Sizes

import dsbackend
from dsbackend import parallel

TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
SIZES = Sizes()


def micro_batch(engine, number):
    """The ranks of a tensor-parallel group must get the same one."""
    seed = number * engine.mpu.get_data_parallel_world_size() + engine.mpu.get_data_parallel_rank()
    shape = (engine.train_micro_batch_size_per_gpu(), 1)
    starts = torch.randint(len(TEXT) - SIZES.length, shape, generator=torch.Generator().manual_seed(seed))
    rows = TEXT[starts + torch.arange(SIZES.length + 1)].to(engine.device)
    return rows[:, :-1], rows[:, 1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", default="1d", choices=["1d", "2d", "2.5d", "3d"])
    parser.add_argument("--depth", type=int, help="of the mode 2.5d")
    parser.add_argument("--tensor_parallel_size", type=int, help="all ranks by default; the rest are data parallel")
    parser.add_argument("--output_dir", default="out/grid_gpt")
    parser.add_argument("--max_steps", type=int, default=20)
    parser.add_argument("--local_rank", type=int, default=-1, help="passed by the launcher")
    options = dsbackend.add_config_arguments(parser).parse_args()

    dsbackend.init_distributed()
    size = options.tensor_parallel_size or torch.distributed.get_world_size()
    mpu = parallel.initialize_model_parallel(size, mode=options.mode, depth=options.depth)
    torch.manual_seed(0)
    engine, *_ = dsbackend.initialize(args=options, model=GPT(SIZES), mpu=mpu)
    engine.load_checkpoint(options.output_dir)  # Finds nothing the first time.
    accumulation = engine.gradient_accumulation_steps()
    for number in range(engine.global_steps * accumulation, options.max_steps * accumulation):
        loss = engine(*micro_batch(engine, number))
        engine.backward(loss)
        engine.step()
        if engine.was_step_applied() and engine.global_steps % 5 == 0 and engine.global_rank == 0:
            print(f"step {engine.global_steps}: loss {loss.item():.4f}")
    engine.save_checkpoint(options.output_dir)


if __name__ == "__main__":
    main()
