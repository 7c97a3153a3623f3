"""The jobs whose checkpoints are stored in tests/data/format1, and the script that wrote them.

The stored files must keep loading, so never write them again and never change these models. To add a job, run this
file from the root of a checkout of commit 7f35f74, with that commit installed:

    PYTHONPATH=. python PATH/TO/stored_jobs.py NAME...

Beside each checkpoint, expected.safetensors holds what the live job had, not what it wrote: its weights at the save
("saved/NAME") and two steps later ("later/NAME").
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import dsbackend
from dsbackend.checkpoint.job.consolidation import full_state_dict
from tests.support.ranks import Ranks

DATA = Path(__file__).parent.parent / "data" / "format1"
VOCABULARY, WIDTH, MICRO_BATCHES, SAVED_STEPS, LATER_STEPS = 11, 6, 4, 3, 2
CLIENT_STATE = {"epoch": 2, "notes": {"best": (0.5, None), "seen": {1, 2}, "order": torch.arange(3)}}


@dataclass(frozen=True)
class Job:
    model: str = "dense"
    precision: str = "fp32"
    stage: int = 1
    degree: int = 1  # Of the pipeline, of tensor parallelism or of expert parallelism, as the model has it.
    world: int = 2


JOBS = {
    "zero3_bf16": Job(precision="bf16", stage=3),
    "zero1_fp16": Job(precision="fp16"),
    "zero0_fp32": Job(stage=0, world=1),
    "pipeline": Job("pipeline", degree=2),
    "tensor_parallel": Job(stage=2, degree=2),
    "experts": Job("experts", stage=2, degree=2),
}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)

    def forward(self, hidden):
        return self.down_proj(self.up_proj(hidden).tanh())


class Model(nn.Module):
    """A tied weight, a frozen one, and buffers of two dtypes."""

    def __init__(self, job):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Mlp()])
        if job.model == "experts":
            options = {"k": 2, "drop_tokens": False, "top2_2nd_expert_sampling": False}
            self.layers[0] = dsbackend.moe.MoE(WIDTH, Mlp(), 2, job.degree, **options)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5, requires_grad=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(WIDTH))
        self.register_buffer("order", torch.randperm(VOCABULARY))

    def forward(self, tokens, labels):
        hidden = self.embed(self.order[tokens])
        hidden = self.layers[0](hidden + self.shift.to(hidden.dtype))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return loss_of(self.head(hidden * self.gain), labels)


def loss_of(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def unembed(embedding, hidden):
    return hidden @ embedding.weight.t()


def pipeline(job):
    pipe = dsbackend.pipe
    layers = [
        pipe.TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH),
        pipe.LayerSpec(Mlp),
        pipe.LayerSpec(Mlp),
        pipe.TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH, forward_fn=unembed),
    ]
    return pipe.PipelineModule(layers, num_stages=job.degree, loss_fn=loss_of, partition_method="uniform")


def start(job, seed):
    torch.manual_seed(seed)
    model = pipeline(job) if job.model == "pipeline" else Model(job)
    replicas = job.world if job.model == "experts" else job.world // job.degree
    config = {
        "train_micro_batch_size_per_gpu": 5,
        "gradient_accumulation_steps": MICRO_BATCHES // replicas,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": job.stage, "stage3_param_persistence_threshold": 0},
        # A large eps lets a wrong moment show in the weights.
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 8, "warmup_type": "linear"},
        },
        "fp16": {"enabled": job.precision == "fp16", "initial_scale_power": 4, "loss_scale_window": 2},
        "bf16": {"enabled": job.precision == "bf16"},
        "tensor_parallel": {"autotp_size": job.degree if job.model == "dense" else 1},
        "log_level": "warning",
    }
    trained = [param for param in model.parameters() if param.requires_grad]
    return dsbackend.initialize(model=model, model_parameters=trained, config=config)[0]


def batch(step, micro_batch):
    generator = torch.Generator().manual_seed(100 * step + micro_batch)
    return tuple(torch.randint(VOCABULARY, (2, 5), generator=generator))


def train(engine, job, steps):
    own = range(engine.mesh["dp"].rank, MICRO_BATCHES, engine.mesh["dp"].size)
    for step in range(engine.global_steps, engine.global_steps + steps):
        if job.model == "pipeline":
            engine.train_batch(batch(step, micro_batch) for micro_batch in own)
            continue
        for micro_batch in own:
            engine.backward(engine(*batch(step, micro_batch)))
            engine.step()


def weights_of(engine):
    """The whole model on rank 0, and nothing on the others."""
    state = full_state_dict(engine.module, engine.mesh) or {}
    return {name: tensor.clone() for name, tensor in state.items()}


def write(name):
    job = JOBS[name]
    engine = start(job, seed=0)
    train(engine, job, SAVED_STEPS)
    engine.save_checkpoint(str(DATA / name), client_state=CLIENT_STATE)
    expected = {f"saved/{key}": tensor for key, tensor in weights_of(engine).items()}
    train(engine, job, LATER_STEPS)
    expected |= {f"later/{key}": tensor for key, tensor in weights_of(engine).items()}
    if dist.get_rank() == 0:
        save_file(expected, DATA / name / "expected.safetensors")
    engine.destroy()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with Ranks(JOBS[name].world) as ranks:
            ranks.run(write, name)
