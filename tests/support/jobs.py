"""A small training job, described once and run by dsbackend, by the real DeepSpeed or by plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.support.ranks import DEVICE

VOCABULARY, WIDTH = 19, 13  # Odd sizes force padding, and tensors that straddle shards.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 21), nn.Linear(21, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class TinyModel(nn.Module):
    """Embedding, blocks and a head that is tied to the embedding."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch(step, slot):
    """Micro-batch number `slot` of a step, whichever rank gets it."""
    generator = torch.Generator().manual_seed(1000 * step + slot)
    return torch.randint(VOCABULARY, (2, 6), generator=generator).to(DEVICE)


def cross_entropy(model, step, slot):
    tokens, labels = batch(step, slot)
    return functional.cross_entropy(model(tokens).float(), labels)


def adamw(model):
    """Two groups. A large eps lets a wrongly scaled gradient show, which Adam would otherwise hide."""
    biases = [param for name, param in model.named_parameters() if name.endswith("bias")]
    others = [param for name, param in model.named_parameters() if not name.endswith("bias")]
    groups = [{"params": others}, {"params": biases, "lr": 0.02, "weight_decay": 0.0}]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0.01, eps=0.01, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


@dataclass(frozen=True)
class Job:
    model: Callable = TinyModel
    optimizer: Callable = adamw
    loss: Callable = cross_entropy
    steps: int = 4
    accumulation: int = 1
    clipping: float = 0.0
    zero: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)

    def config(self, stage):
        """Stage 3 keeps nothing gathered unless `zero` says so: a tiny model would otherwise never be partitioned."""
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clipping,
            "zero_allow_untested_optimizer": True,
            "log_level": "warning",
            "zero_optimization": {
                "stage": stage,
                "stage3_max_reuse_distance": 0,
                "stage3_param_persistence_threshold": 0,
                "reduce_bucket_size": 600,
                **self.zero,
            },
            **self.extra,
        }

    def start(self, stage, backend=None):
        if backend is None:
            import dsbackend as backend
        model = self.model()
        return backend.initialize(model=model, optimizer=self.optimizer(model), config=self.config(stage))[0]


@dataclass
class Run:
    losses: list = field(default_factory=list)  # By step and slot; a rank has its own slots only.
    norms: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)


def slots_of_this_rank(accumulation):
    return range(dist.get_rank(), accumulation * dist.get_world_size(), dist.get_world_size())


def whole_weights(model, backend=None):
    """Every rank calls it."""
    if backend is None:
        import dsbackend as backend
    with backend.zero.GatheredParameters(list(model.parameters())):
        return {name: value.detach().to("cpu", torch.float32, copy=True) for name, value in model.state_dict().items()}


def train(engine, job, steps=None, backend=None):
    run = Run()
    for step in steps or range(job.steps):
        run.losses.append({})
        for slot in slots_of_this_rank(job.accumulation):
            loss = job.loss(engine, step, slot)
            engine.backward(loss)
            engine.step()
            run.losses[-1][slot] = loss.item()
        norm = engine.get_global_grad_norm()
        run.norms.append(None if norm is None else float(norm))
    run.weights = whole_weights(engine.module, backend)
    return run


def with_dsbackend(job, stage, strict=False):
    from tests.support.strict import strict_transport

    with strict_transport(strict):
        return train(job.start(stage), job)


def with_deepspeed(job, stage):
    import deepspeed

    engine = job.start(stage, deepspeed)
    run = train(engine, job, backend=deepspeed)
    engine.destroy()
    return run


def with_plain_torch(job, world, dtype=torch.float32, loss_scale=1.0, steps=None):
    """The oracle: one process and the whole batch. In 16 bits it is the usual loop with fp32 master weights."""
    model, master, run = job.model().to(DEVICE), job.model().to(DEVICE), Run()
    if dtype != torch.float32:
        master.load_state_dict(model.to(dtype).state_dict())
    optimizer, num_slots = job.optimizer(master), job.accumulation * world
    pairs = [pair for pair in zip(model.parameters(), master.parameters(), strict=True) if pair[0].requires_grad]
    for step in steps or range(job.steps):
        run.losses.append({})
        model.zero_grad()
        for slot in range(num_slots):
            loss = job.loss(model, step, slot)
            (loss * loss_scale / num_slots).backward()
            run.losses[-1][slot] = loss.item()
        for param, full in pairs:
            # As in DeepSpeed, an unused parameter has a gradient of zero, so decay and momentum still move it.
            full.grad = torch.zeros_like(full) if param.grad is None else param.grad.to(full.dtype) / loss_scale
            full.data.copy_(full.where(full.to(param.dtype) == param, param))  # What the job wrote to a weight stays.
        run.norms.append(nn.utils.clip_grad_norm_(master.parameters(), job.clipping or torch.inf).item())
        optimizer.step()
        for param, full in pairs:
            param.data.copy_(full.detach())
    run.weights = {name: value.detach().to("cpu", torch.float32) for name, value in model.state_dict().items()}
    return run


def distance(run, other):
    return torch.cat([(run.weights[name] - other.weights[name]).flatten() for name in run.weights]).norm().item()


def assert_same_run(got, want):
    """In fp32 only the order of the sums differs."""
    close = {"rtol": 1e-4, "atol": 2e-6}
    for own, whole in zip(got.losses, want.losses, strict=True):
        torch.testing.assert_close(own, {slot: whole[slot] for slot in own}, **close)
    if None not in want.norms:
        torch.testing.assert_close(got.norms, want.norms, **close)
    torch.testing.assert_close(got.weights, want.weights, **close)
