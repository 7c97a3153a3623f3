"""One training job, on a pipeline and on plain single-process PyTorch."""

from dataclasses import dataclass, field

import torch
from torch import nn

import dsbackend
from dsbackend.pipe import DualPipeVModule, PipelineModule
from tests.support.strict import strict_transport

WIDTH, VOCABULARY = 13, 17  # They force padding at every number of ranks.


class Embed(nn.Embedding):
    def forward(self, tokens):
        """Nested tuples, with an integer and a boolean tensor in them."""
        return super().forward(tokens), (tokens, (tokens % 3 > 0,))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH, bias=False)

    def forward(self, state):
        hidden, (tokens, (mask,)) = state
        assert (tokens.dtype, mask.dtype) == (torch.int64, torch.bool)
        change = self.down(self.up(self.norm(hidden)).tanh_()) * mask[..., None]
        return hidden + change + (tokens[..., None] / 100).to(hidden.dtype), state[1]


class Head(nn.Linear):
    def forward(self, state):
        return super().forward(state[0])


def make_layers():
    """The first and the last layer share their weight."""
    torch.manual_seed(0)
    layers = [Embed(VOCABULARY, WIDTH), *(Block() for _ in range(7)), Head(WIDTH, VOCABULARY)]
    layers[0].weight = layers[-1].weight
    return layers


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


@dataclass(frozen=True)
class Job:
    schedule: str = "1f1b"
    stages: int = 2
    micro_batches: int = 4
    zero: int = 0
    steps: int = 3
    clipping: float = 0.05  # Well below the gradient's norm.
    lengths: tuple = ((5,),)  # By step and micro-batch, both taken in a cycle.
    is_strict: bool = True
    optimizer: str = "SGD"  # Adam would hide a wrongly scaled gradient.
    sections: dict = field(default_factory=dict)
    zero_keys: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def batches(self, step, replica):
        lengths = self.lengths[step % len(self.lengths)]
        for index in range(self.micro_batches):
            generator = torch.Generator().manual_seed(10_000 * step + 100 * replica + index)
            yield tuple(torch.randint(VOCABULARY, (2, 2, lengths[index % len(lengths)]), generator=generator))

    def make_optimizer(self, model):
        params = list(model.parameters())
        groups = [{"params": [p for p in params if p.dim() > 1]}, {"params": [p for p in params if p.dim() == 1]}]
        groups[0]["weight_decay"] = 0.01
        if self.optimizer == "SGD":
            return torch.optim.SGD(groups, lr=0.5, momentum=0.9)
        return torch.optim.AdamW(groups, lr=0.01, eps=0.01)

    def config(self):
        return {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": self.micro_batches,
            "gradient_clipping": self.clipping,
            "log_level": "error",
            "zero_optimization": {
                "stage": self.zero,
                "stage3_max_reuse_distance": 0,
                "stage3_param_persistence_threshold": 0,
                **self.zero_keys,
            },
            "dsbackend": {} if self.schedule == "dualpipev" else {"pipeline_schedule": self.schedule},
            **self.sections,
        }

    def start(self, layers=None):
        kind = DualPipeVModule if self.schedule == "dualpipev" else PipelineModule
        module = kind(layers or make_layers(), num_stages=self.stages, loss_fn=loss_fn, **self.options)
        return dsbackend.initialize(model=module, optimizer=self.make_optimizer(module), config=self.config())[0]

    def train(self, engine, steps):
        replica = engine.grid.get_data_parallel_rank()
        return [engine.train_batch(self.batches(step, replica)).item() for step in steps]


def weights_of(engine):
    with dsbackend.zero.GatheredParameters(engine.module.parameters()):
        return {name: value.detach().float().cpu().clone() for name, value in engine.module.state_dict().items()}


def on_pipeline(job):
    with strict_transport(job.is_strict):
        engine = job.start()
        losses = job.train(engine, range(job.steps))
        result = losses, weights_of(engine), engine.get_global_grad_norm().item()
        engine.destroy()
    return result


def on_plain_torch(job, num_replicas=1):
    model = nn.Sequential(*make_layers())
    optimizer, losses = job.make_optimizer(model), []
    for step in range(job.steps):
        batches = [batch for replica in range(num_replicas) for batch in job.batches(step, replica)]
        loss = sum(loss_fn(model(tokens), labels) for tokens, labels in batches) / len(batches)
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), job.clipping or torch.inf)
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict(), norm.item()


def assert_same(results, expected, tolerance=1e-5):
    """In fp32 only the order of the sums differs."""
    expected_losses, expected_weights, expected_norm = expected
    for losses, weights, norm in results:
        torch.testing.assert_close([*losses, norm], [*expected_losses, expected_norm], rtol=tolerance, atol=tolerance)
        own = {name: expected_weights[name] for name in weights}
        torch.testing.assert_close(weights, own, rtol=tolerance, atol=tolerance)
    assert {name for _, weights, _ in results for name in weights} == set(expected_weights)
