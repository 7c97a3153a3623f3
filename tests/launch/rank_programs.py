"""What the launcher's tests run on each rank: `rank_programs.py --local_rank=N NAME ARGUMENTS...`."""

import atexit
import fcntl
import itertools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

RANK = int(os.environ["RANK"])
# These must outlive their groups: torch 2.6 can deadlock if a gloo thread frees a tensor while its group is deleted.
TOTALS = []


def leave(name, value):
    Path(f"{name}.part").write_text(json.dumps(value))
    Path(f"{name}.part").rename(name)


def describe(*arguments):
    print(f"hello from rank {RANK}")
    cores, deepspeed = sorted(os.sched_getaffinity(0)), find_spec("deepspeed").origin
    leave(f"rank{RANK}.json", {"argv": sys.argv[1:], "env": dict(os.environ), "cores": cores, "deepspeed": deepspeed})


def linger():
    """With a child that ignores every polite signal."""
    child = subprocess.Popen(
        ["sh", "-c", "trap '' INT TERM; exec sleep 120"], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )
    leave(f"pids{RANK}.json", [os.getpid(), child.pid])
    time.sleep(120)


def linger_alone():
    leave(f"pids{RANK}.json", [os.getpid()])
    time.sleep(120)


def last_rank_fails(how):
    """Rank 0 fails as an echo, as it would in a collective, and is the first to exit."""
    last = int(os.environ["WORLD_SIZE"]) - 1
    if last == RANK:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exits":
            sys.exit(7)

        atexit.register(lambda: (Path("gone").touch(), time.sleep(120)))
        raise ValueError("the real cause")
    while RANK > 0 or not Path("gone").exists():
        time.sleep(0.02)
    raise ConnectionError("an echo")


def sum_ranks(*arguments):
    """Over a real process group. While a restart is left, the last rank then fails and the others would wait."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(RANK + 1)
    dist.all_reduce(total)
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
        if dist.get_world_size() - 1 == RANK:
            raise ValueError("a passing fault")
        time.sleep(120)
    interfaces = [name for _, name in socket.if_nameindex()]
    facts = {"total": total.item(), "attempt": attempt, "interfaces": interfaces, "env": dict(os.environ)}
    leave(f"rank{RANK}.json", {**facts, "arguments": arguments})
    dist.destroy_process_group()


def meet_elsewhere(port):
    """In every way that a script may choose, one after the other, each while the group before is still referenced."""
    import deepspeed
    import torch
    import torch.distributed as dist

    groups = []

    def add_up_and_leave():
        total = torch.tensor(RANK + 1)
        dist.all_reduce(total)
        TOTALS.append(total)
        groups.append(dist.group.WORLD)
        dist.destroy_process_group()

    place = {"rank": RANK, "world_size": 2, "timeout": timedelta(seconds=30)}
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, RANK == 0, place["timeout"])
    dist.init_process_group("gloo", store=store, **place)
    add_up_and_leave()
    deepspeed.init_distributed("gloo", init_method=f"tcp://127.0.0.1:{port}", **place)
    add_up_and_leave()
    os.environ["MASTER_PORT"] = port
    for late_rank in (0, 1):
        time.sleep(0.2 * (late_rank == RANK))
        deepspeed.init_distributed(timeout=place["timeout"])
        add_up_and_leave()
    leave(f"rank{RANK}.json", [total.item() for total in TOTALS])


def save_when_warned(status="0", *start_methods):
    """Rank 0 takes longer to save. A child stands for a process that the save needs."""
    caught = []
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: caught.append(number))
    batches = itertools.repeat(None)
    if start_methods:
        import deepspeed
        from torch.utils.data import DataLoader

        deepspeed.init_distributed()
        loaders = [DataLoader(range(10**6), num_workers=1, multiprocessing_context=each) for each in start_methods]
        batches = zip(*loaders, strict=True)
        next(batches)
        batches = zip(batches, loaders[-1], strict=True)  # This worker is still starting when the signal comes.
    child = subprocess.Popen(["sleep", "120"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    leave(f"pids{RANK}.json", [os.getpid(), child.pid])
    while not (caught or Path("enough").exists()):
        time.sleep(0.02)
    for _ in range(10 if RANK == 0 else 1):
        next(batches)
        time.sleep(0.1)
    for method in start_methods:  # Only loaders' workers are shielded.
        helper = multiprocessing.get_context(method).Process(target=exit_if_blocked)
        helper.start()
        helper.join()
        assert helper.exitcode == 0
    leave(f"rank{RANK}.json", {"caught": caught, "child_lives": child.poll() is None})
    child.kill()
    sys.exit(int(status))


def exit_if_blocked():
    sys.exit(len(signal.pthread_sigmask(signal.SIG_BLOCK, [])))


def hold_a_lock():
    """Stands for a job that writes checkpoints: a second one that runs at the same time finds the file locked."""
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    with open("lock", "a") as lock:
        if RANK == 0:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                Path("split").touch()
        place = {name: os.environ[name] for name in ("WORLD_SIZE", "MASTER_ADDR")}
        leave(f"attempt {attempt} rank {RANK}.json", {**place, "pid": os.getpid()})
        while not Path("enough").exists():
            time.sleep(0.05)


def ignore_signals():
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    linger()


def last_rank_exits(status):
    sys.exit(int(status) if int(os.environ["WORLD_SIZE"]) - 1 == RANK else 0)


def train_and_resume():
    """Six steps with a checkpoint after each. In the first attempt rank 1 is killed after the third."""
    import deepspeed
    import torch

    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": 2},
    }
    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(4, 1), config=config)
    if Path("saved/latest").exists():
        engine.load_checkpoint("saved")
    first_step = engine.global_steps
    for step in range(first_step, 6):
        if (RANK, step, first_step) == (1, 3, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        engine.backward(engine(torch.full((2, 4), step + RANK + 1.0)).square().mean())
        engine.step()
        engine.save_checkpoint("saved")
    leave(f"rank{RANK}.json", {"first_step": first_step, "weight": engine.module.weight.tolist()})


if __name__ == "__main__":
    name, *arguments = (argument for argument in sys.argv[1:] if not argument.startswith("--local_rank="))
    globals()[name](*arguments)
