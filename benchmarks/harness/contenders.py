"""One training step on each contender: bf16 with fp32 master weights, AdamW, clipping at 1.0."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness.ranks import current_device

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CLIPPING = 1.0

# Takes a step's micro-batches and returns the last one's loss.
Step = Callable[[Sequence[dict[str, torch.Tensor]]], torch.Tensor]


@dataclass(frozen=True)
class Job:
    """One row of a comparison."""

    model: str  # A key of `MODELS`.
    contender: str  # A key of `CONTENDERS`.
    stage: int = 0
    accumulation: int = 1
    zero: dict[str, Any] = field(default_factory=dict)  # More keys for `zero_optimization`.
    sections: dict[str, Any] = field(default_factory=dict)  # More top-level keys for the config.
    variant: str = ""  # Tells two rows of one contender apart.
    transport: str = ""  # dsbackend's DSBACKEND_TRANSPORT.

    @property
    def label(self) -> str:
        return f"{self.contender}, {self.variant}" if self.variant else self.contender

    def config(self) -> dict[str, Any]:
        """The config that dsbackend and DeepSpeed both get. Whatever it leaves out keeps its default."""
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": CLIPPING,
            "bf16": {"enabled": True},
            "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
            "zero_optimization": {"stage": self.stage, **self.zero},
            **self.sections,
        }


def _on_engine(library: Any, model: torch.nn.Module, job: Job) -> Step:
    engine, *_ = library.initialize(model=model, model_parameters=model.parameters(), config=job.config())

    def step(batches: Sequence[dict[str, torch.Tensor]]) -> torch.Tensor:
        for batch in batches:
            loss = engine(**batch).loss
            engine.backward(loss)
            engine.step()
        return loss.detach()

    return step


def on_dsbackend(model: torch.nn.Module, job: Job) -> Step:
    import dsbackend

    os.environ.pop("DSBACKEND_TRANSPORT", None)  # The shell's would make the row's label untrue.
    if job.transport:
        os.environ["DSBACKEND_TRANSPORT"] = job.transport
    return _on_engine(dsbackend, model, job)


def on_deepspeed(model: torch.nn.Module, job: Job) -> Step:
    """The real DeepSpeed as installed, with its own compiled optimizer and communication ops."""
    import deepspeed

    if hasattr(deepspeed, "__dsbackend__"):
        raise RuntimeError(
            "The import redirect is on, so the peer would be dsbackend. Run the benchmark without `dsbackend exec`."
        )
    return _on_engine(deepspeed, model, job)


def on_fsdp2(model: torch.nn.Module, job: Job) -> Step:
    """Like stage 3 when parameters are released after forward, and like stage 2 when they are kept."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    device = current_device()
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16),
    }
    if "offload_optimizer" in job.zero:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for block in blocks:
        if job.sections.get("compile"):
            block.compile()
        fully_shard(block, reshard_after_forward=job.stage == 3, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # Backward needs the root's parameters at once.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(batches: Sequence[dict[str, torch.Tensor]]) -> torch.Tensor:
        for batch in batches:
            loss = model(**batch).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def on_baseline(model: torch.nn.Module, job: Job) -> Step:
    """Forward and backward alone, with no communication and no update: what no engine can go below."""
    model.to(current_device(), torch.bfloat16)

    def step(batches: Sequence[dict[str, torch.Tensor]]) -> torch.Tensor:
        for batch in batches:
            loss = model(**batch).loss
            loss.backward()
            model.zero_grad()
        return loss.detach()

    return step


CONTENDERS: dict[str, Callable[[torch.nn.Module, Job], Step]] = {
    "baseline": on_baseline,
    "dsbackend": on_dsbackend,
    "deepspeed": on_deepspeed,
    "fsdp2": on_fsdp2,
}
