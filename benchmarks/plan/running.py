"""Running a planned layout as a user would: the config that the planner wrote, and the duties that it names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import dsbackend
from dsbackend.plan.pricing import Estimate
from dsbackend.plan.request import Request


class Planned(NamedTuple):
    folder: str
    config: dict[str, Any]
    sequence: int
    num_stages: int
    is_dual: bool

    @classmethod
    def of(cls, folder: str, estimate: Estimate) -> "Planned":
        layout = estimate.layout
        config = estimate.job.config_of(layout) | {"log_level": "warning"}
        return cls(folder, config, estimate.job.sequence, layout.degrees.pipeline, layout.schedule == "dualpipev")


def one_layout(folder: str, samples: int, sequence: int, **options: Any) -> Estimate:
    """`samples` are those of a micro-batch."""
    fixed = {"stage": 1, "tp": 1, "pp": 1, "recompute": "none", "tokens": samples * sequence, "sequence": sequence}
    return Request(**fixed | options).search(folder).best(1, must_fit=False)[0]


def start(planned: Planned, adapt: Callable[[Any], Any] = lambda model: model) -> tuple[Any, Callable[[], None]]:
    """The engine, and a function that trains it for one update."""
    torch.manual_seed(0)
    settings = AutoConfig.from_pretrained(planned.folder, use_cache=False)
    model = adapt(AutoModelForCausalLM.from_config(settings)).train()
    if planned.num_stages > 1:
        kind = dsbackend.pipe.DualPipeVModule if planned.is_dual else dsbackend.pipe.PipelineModule
        model = dsbackend.pipe.from_causal_lm(model, kind, num_stages=planned.num_stages)
    engine = dsbackend.initialize(model=model, config=planned.config)[0]
    mesh = engine.mesh
    shape = (engine.train_micro_batch_size_per_gpu(), planned.sequence)
    generator = torch.Generator().manual_seed(mesh["dp"].rank)
    tokens = torch.randint(settings.vocab_size, shape, generator=generator).to(mesh.device)
    inputs = {"input_ids": tokens, "labels": tokens}
    if mesh["sp"].size > 1:
        positions = torch.arange(planned.sequence, device=mesh.device).expand(shape)
        inputs |= {"position_ids": positions, "shift_labels": tokens.roll(-1, 1)}
        inputs = {name: each.chunk(mesh["sp"].size, 1)[mesh["sp"].rank].contiguous() for name, each in inputs.items()}

    def update() -> None:
        steps = engine.gradient_accumulation_steps()
        if planned.num_stages > 1:
            engine.train_batch(iter([(tokens, tokens)] * steps))
            return
        for _ in range(steps):
            engine.backward(engine(**inputs).loss)
            engine.step()

    return engine, update
