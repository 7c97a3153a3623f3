"""A job that may be stopped at any step, and the same job on plain PyTorch. As a script, it is one of its ranks.

The script logs each step's loss in `steps.jsonl`. It holds back at step N, while a file `hold N` exists and it has not
been signalled, so that a test can act there.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

JOB = Path(__file__)
STEPS, MICRO, GLOBAL_BATCH = 8, 2, 8
ON_ONE = {"gradient_accumulation_steps": GLOBAL_BATCH // MICRO}
# An epoch is three global batches, of which the last is filled up.
DATA = [(row[:4], row[4:]) for row in torch.randn(21, 5, generator=torch.Generator().manual_seed(0))]


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))


def config(stage, ranks=2, **own):
    return {
        "train_micro_batch_size_per_gpu": MICRO,
        "gradient_accumulation_steps": GLOBAL_BATCH // MICRO // ranks,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "eps": 0.01, "weight_decay": 0}},
        "zero_optimization": {"stage": stage},
        "dsbackend": own,
    }


def steps(engine, loader):
    """Yields before each update's first micro-batch. The value is the mean loss of the update before, if any."""
    losses = []
    for epoch in range(loader.first_epoch, STEPS):
        loader.data_sampler.set_epoch(epoch)
        for x, y in loader:
            if not losses or engine.was_step_applied():
                yield sum(losses) / len(losses) if losses else None
                losses = []
            if engine.global_steps == STEPS:
                return
            loss = mse_loss(engine(x.to(engine.device)), y.to(engine.device))
            engine.backward(loss)
            losses.append(loss.detach())
            engine.step()


def undisturbed(shuffle=True):
    """Each step's loss, and the last weights."""
    net, losses = model(), []
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.05, eps=0.01, weight_decay=0)
    for step in range(STEPS):
        epoch, index = divmod(step, 3)
        order = torch.randperm(21, generator=torch.Generator().manual_seed(epoch)) if shuffle else torch.arange(21)
        rows = [DATA[row] for row in order.repeat(2)[index * GLOBAL_BATCH :][:GLOBAL_BATCH]]
        x, y = map(torch.stack, zip(*rows, strict=True))
        loss = mse_loss(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, net.state_dict()


def logged(folder):
    """The step, the number of ranks and the loss of each line."""
    log = folder / "steps.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def assert_undisturbed(folder, steps_and_ranks):
    lines, (expected, _) = logged(folder), undisturbed()
    assert [(step, ranks) for step, ranks, _ in lines] == steps_and_ranks
    losses = [loss for *_, loss in lines]
    torch.testing.assert_close(losses, [expected[step - 1] for step, _ in steps_and_ranks], rtol=1e-5, atol=0)


def held_rank(folder, step, rank):
    """Wait until the rank holds back at that step, and return its process id."""
    from tests.support.commands import wait_until

    mark = folder / f"held {step} rank {rank}"
    wait_until(lambda: mark.exists() and mark.read_text(), deadline=120)
    return int(mark.read_text())


def main(ranks):
    import deepspeed

    from dsbackend.preemption import notice

    settings = config(2, ranks, preemption_dir="saved")
    engine, _, loader, _ = deepspeed.initialize(model=model(), config=settings, training_data=DATA)
    loader.num_local_io_workers = 1
    for loss in steps(engine, loader):
        if loss is not None:
            dist.all_reduce(loss)
            if engine.global_steps % 2 == 0:
                engine.save_checkpoint("saved")
            if dist.get_rank() == 0:
                with open("steps.jsonl", "a") as log:
                    world = dist.get_world_size()
                    print(json.dumps([engine.global_steps, world, loss.item() / world]), file=log)
        hold = Path(f"hold {engine.global_steps}")
        if hold.exists():
            Path(f"held {engine.global_steps} rank {dist.get_rank()}").write_text(str(os.getpid()))
        while hold.exists() and not notice.is_caught:
            time.sleep(0.05)


if __name__ == "__main__":
    main(int(sys.argv[-1]))
