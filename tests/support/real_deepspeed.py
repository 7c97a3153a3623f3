"""Ranks on which `import deepspeed` gives the real DeepSpeed: the oracle.

Import it inside the function that runs on the ranks, never at the top of a test file, so that one function can serve
both `run_on_real_deepspeed` and `run_on_redirected_ranks`.

DeepSpeed compiles its optimizers on first use, for over a minute each. Pass a torch optimizer, or a config that went
through `with_torch_adam`. It also keeps its process groups in module globals, so a test of a pipeline, expert or
tensor-parallel layout makes its own `Ranks(world, setup=use_real_deepspeed)`.
"""

import logging
import os
import sys
from pathlib import Path

from dsbackend.redirect import compat_folder
from tests.support.ranks import run_on_pool


def use_real_deepspeed():
    """Import the real DeepSpeed in this rank, and have it adopt the rank's process group if there is one."""
    import torch.distributed as dist

    sys.path[:] = [entry for entry in sys.path if Path(entry) != compat_folder()]
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # It compiles a few helpers, which only costs time here.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # It looks for ninja.

    import deepspeed

    assert not hasattr(deepspeed, "__dsbackend__"), "our `deepspeed` is already imported in this process"
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Falls back to gloo, with nothing to compile.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it where the CPU has none.
    if dist.is_initialized():
        deepspeed.init_distributed(dist.get_backend())


def run_on_real_deepspeed(work, *args, world=2, **kwargs):
    """Like `run_on_ranks`, on shared ranks that have imported the real DeepSpeed."""
    return run_on_pool(world, use_real_deepspeed, work, args, kwargs)


def with_torch_adam(config):
    """A copy of a config with an Adam or AdamW section, for the same update with nothing to compile."""
    optimizer = config["optimizer"]
    # Spelled out because torch's AdamW would default to 0.01, and DeepSpeed's own defaults to 0.
    params = {"weight_decay": 0.0, **optimizer.get("params", {}), "torch_adam": True}
    return {**config, "optimizer": {**optimizer, "params": params}, "zero_force_ds_cpu_optimizer": False}
