"""Ranks for benchmarks: one thread each and, on CPU, each pinned to a core.

They are forked from a server that has imported torch and transformers, which every contender needs. Each rank imports
its own engine, so an engine's import counts in its own memory only. The allocator keeps its default settings.
"""

import importlib
import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.ranks import Ranks

DEADLINE = 1800  # Seconds for any one call. DeepSpeed compiles its ops in the first run on a machine.

_MODEL_MODULES = [
    "transformers.models.auto.modeling_auto",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
]


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def idle_ranks(world: int, device: str) -> Ranks:
    """New processes for `pinned_ranks`, which have not touched the device."""
    os.environ["OMP_NUM_THREADS"] = "1"
    # Importing transformers may initialize CUDA, which a forked process could then not use.
    multiprocessing.set_forkserver_preload([*(_MODEL_MODULES if device == "cpu" else ()), "tests.support.preload"])
    return Ranks(world, timeout=None, setup=_import_models)


def pinned_ranks(
    world: int, device: str = "cpu", *, verbose: bool = False, deadline: float = 120, idle: Ranks | None = None
) -> Ranks:
    """New ranks in a process group. `.run(function, *args)` calls a module-level function on all; `.close()` ends them.

    Their output is dropped unless `verbose`; an exception still comes back with its traceback.
    """
    ranks = idle or idle_ranks(world, device)
    try:
        ranks.run(_join, device, verbose, deadline=deadline)
    except BaseException:
        ranks.close()
        raise
    return ranks


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if "nccl" in dist.get_backend() else torch.device("cpu")


def _import_models() -> None:
    for name in _MODEL_MODULES:
        importlib.import_module(name)


def _join(device: str, verbose: bool) -> None:
    rank = int(os.environ["RANK"])
    os.environ["DS_ACCELERATOR"] = device
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed needs ninja.
    if not verbose:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
    if device == "cuda":
        torch.cuda.set_device(rank)
    else:
        # Before the group exists, so that its threads share the core too.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=DEADLINE))
