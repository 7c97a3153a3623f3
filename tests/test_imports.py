"""A job pays for no heavy package, and no feature of ours, that it does not use."""

import subprocess
import sys

from tests.support.ranks import free_port

JOB = """
import sys

import dsbackend

dsbackend.install()
import deepspeed

assert "torch" not in sys.modules
import torch

HEAVY = {"torch._dynamo", "torch._inductor", "torch.distributed.tensor", "torch.utils.tensorboard", "sympy", "triton"}
HEAVY |= {"torchao", "transformers", "peft", "bitsandbytes", "wandb", "fsspec"}
HEAVY |= {f"dsbackend.{name}" for name in ("plan.search", "engine.pipeline", "fp8.transform", "launch", "cli")}
HEAVY |= {f"dsbackend.parallel.{name}" for name in ("moe", "sequence", "traceable", "tensor.auto.splitting")}


class Tripwire:
    def find_spec(self, name, path=None, target=None):
        if name in HEAVY and sys._getframe(1).f_back.f_code.co_name != "find_spec":
            raise SystemError(f"{name} is imported")


sys.meta_path.insert(0, Tripwire())
for stage in range(4):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": zero, "steps_per_print": 1}
    engine = deepspeed.initialize(model=model, config=config)[0]
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()
assert not HEAVY & set(sys.modules)
"""


def test_importing_initializing_and_training_load_neither_the_compiler_nor_optional_features(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    job = subprocess.run([sys.executable, "-c", JOB], capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, job.stderr
