"""A small job that runs on either backend, and its plain PyTorch twin."""

import copy
import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

from tests.support.ranks import DEVICE

SLOTS = 6  # Micro-batches per step, whatever the world size.
ADAM = {"lr": 0.01, "eps": 0.01}  # A large eps lets a wrong moment show in the weights.


class Model(nn.Module):
    """Awkward sizes, a tied weight, a frozen one, a 0-dimensional one, and buffers."""

    def __init__(self, seed=0, gain_shape=()):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 7)
        self.blocks = nn.ModuleList([nn.Linear(7, 13), nn.Linear(13, 13), nn.Linear(13, 7)])
        self.blocks[1].weight.requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(gain_shape) + 1)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(7))
        self.register_buffer("order", torch.randperm(11))

    def forward(self, tokens):
        x = self.embed(self.order[tokens])
        x = x + self.shift.to(x.dtype)
        for block in self.blocks:
            x = block(x).tanh()
        return nn.functional.cross_entropy(self.head(x * self.gain).float(), tokens.roll(1))


def optimizer_of(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = {"params": [p for p in trained if p.dim() == 2], "weight_decay": 0.1}
    return torch.optim.AdamW([matrices, {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0}], **ADAM)


def batch(step, slot):
    return torch.randint(11, (5,), generator=torch.Generator().manual_seed(100 * step + slot))


def plain_run(steps, gain_shape=()):
    """The model and the optimizer after one process of plain PyTorch."""
    model = Model(0, gain_shape)
    optimizer = optimizer_of(model)
    for step in range(steps):
        optimizer.zero_grad()
        for slot in range(SLOTS):
            (model(batch(step, slot)) / SLOTS).backward()
        optimizer.step()
    return model, optimizer


@dataclass
class Job:
    stage: int
    precision: str = "fp32"
    seed: int = 0
    zero: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)
    gain_shape: tuple = ()

    def config(self):
        config = {
            "train_micro_batch_size_per_gpu": 5,
            "gradient_accumulation_steps": SLOTS // dist.get_world_size(),
            "gradient_clipping": 0.0,
            "zero_force_ds_cpu_optimizer": False,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.stage, "stage3_param_persistence_threshold": 0, **self.zero},
        }
        if self.precision == "fp16":
            config["fp16"] = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}
        if self.precision == "bf16":
            config["bf16"] = {"enabled": True}
        return config | copy.deepcopy(self.extra)

    def start(self, backend, model=None, optimizer=optimizer_of):
        model = Model(self.seed, self.gain_shape) if model is None else model
        optimizer = None if "optimizer" in self.extra else optimizer(model)
        return backend.initialize(model=model, optimizer=optimizer, config=self.config())[0]


def train(engine, steps):
    losses = []
    for step in steps:
        for micro in range(engine.gradient_accumulation_steps()):
            loss = engine(batch(step, micro * dist.get_world_size() + dist.get_rank()).to(DEVICE))
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    return losses


def weights_of(backend, engine):
    with backend.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: value.detach().to("cpu", copy=True) for name, value in engine.module.state_dict().items()}


def by_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def version_of(directory):
    """The format version of the latest checkpoint."""
    return json.loads((directory / (directory / "latest").read_text() / "manifest.json").read_text())["version"]


def backend_named(name):
    """On ranks that have imported the real DeepSpeed, "deepspeed" is that."""
    return __import__(name)


def run(backend, job, steps, load=None, save=None, save_at=None, **save_options):
    """Load, train and save. Returns the losses, the final weights and the loaded client state."""
    backend = backend_named(backend)
    engine = job.start(backend)
    client_state = engine.load_checkpoint(str(load))[1] if load else None
    save_at = steps.stop if save_at is None else save_at
    losses = train(engine, range(steps.start, save_at))
    if save:
        engine.save_checkpoint(str(save), **save_options)
    losses += train(engine, range(save_at, steps.stop))
    result = {"losses": losses, "weights": weights_of(backend, engine), "global_steps": engine.global_steps}
    engine.destroy()
    return result | {"client_state": client_state and {key: client_state.get(key) for key in ("epoch", "notes")}}


def start_megatron(backend, values):
    """Two tensor-parallel ranks with a fused slice, a slice that does not say how it was cut, and a whole tensor."""
    full, rank, alone = values.view(3, 8), dist.get_rank(), dist.new_subgroups(1)[0]
    mpu = SimpleNamespace(
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=lambda: rank,
        get_model_parallel_world_size=lambda: 2,
    )
    parts = {"fused": full.view(3, 2, 2, 2)[:, :, rank].reshape(3, 4), "opaque": full[rank], "norm": full[0]}
    model = nn.ParameterDict({name: part.clone() for name, part in parts.items()})
    vars(model["fused"]).update(tensor_model_parallel=True, partition_dim=1, partition_stride=2)
    model["opaque"].model_parallel = True
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    return backend.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config, mpu=mpu)[0]
