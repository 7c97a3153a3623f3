"""A small language model in plain PyTorch and in each parallel form, with one state dict, and loops that train them."""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dsbackend
from dsbackend import parallel
from dsbackend.checkpoint.job.consolidation import full_state_dict
from dsbackend.errors import DsbackendError
from tests.support.ranks import DEVICE
from tests.support.strict import strict_transport

# The vocabulary and the MLP's width are odd, so their slices differ in size.
VOCABULARY, WIDTH, INNER, HEADS, HEAD_SIZE, LENGTH, NUM_EXPERTS = 23, 16, 21, 4, 4, 8, 4
ACCUMULATION, CLIP = 2, 0.7


@dataclass(frozen=True)
class Job:
    stage: int = 0
    automatic: int = 1  # The degrees: of automatic tensor parallelism, of the parallel layers, and so on.
    tensor: int = 1
    sequence: int = 1
    experts: int = 0  # 0 for dense MLPs.
    splits_norms: bool = False
    splits_experts: bool = False
    key_heads: int = 2
    steps: int = 3
    strict: bool = True
    zero_init: bool = False
    zero: dict = field(default_factory=dict)

    @property
    def balance(self):
        """The weight of the auxiliary loss, which is not additive over the parts of a sequence."""
        return 0.0 if self.sequence > 1 or self.splits_norms else 0.1

    def replicas(self, world):
        return world // (self.automatic * self.tensor * self.sequence)


class Outcome(NamedTuple):
    losses: list
    norms: list
    weights: dict


def linear(kind, inputs, outputs, job, bias=True, **options):
    if job is None or job.tensor == 1:
        return nn.Linear(inputs, outputs, bias)
    layer = parallel.ColumnParallelLinear if kind == "column" else parallel.RowParallelLinear
    return layer(inputs, outputs, bias, sequence_dim=1 if job.splits_norms else None, **options)


def between_regions(module, job):
    return parallel.mark_sequence_sharded(module) if job and job.splits_norms else module


def attend(query, key, value):
    tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, key_heads, job, mpu):
        super().__init__()
        self.head_dim = HEAD_SIZE
        self.q_proj = linear("column", WIDTH, HEADS * HEAD_SIZE, job, head_size=HEAD_SIZE)
        self.k_proj = linear("column", WIDTH, key_heads * HEAD_SIZE, job, head_size=HEAD_SIZE)
        self.v_proj = linear("column", WIDTH, key_heads * HEAD_SIZE, job, head_size=HEAD_SIZE)
        self.o_proj = linear("row", HEADS * HEAD_SIZE, WIDTH, job)
        self.ulysses = None
        if job and job.sequence > 1:
            self.ulysses = dsbackend.sequence.DistributedAttention(attend, mpu.get_sequence_parallel_group())

    def forward(self, x):
        heads = [layer(x).unflatten(-1, (-1, HEAD_SIZE)) for layer in (self.q_proj, self.k_proj, self.v_proj)]
        return self.o_proj((self.ulysses(*heads, 0) if self.ulysses else attend(*heads)).flatten(2))


class Mlp(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.gate_up_proj = linear("column", WIDTH, 2 * INNER, job, sections=[INNER, INNER])
        self.down_proj = linear("row", INNER, WIDTH, job)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class PlainMoE(nn.Module):
    """Top-2 without dropping, by running every expert on every token."""

    def __init__(self, expert):
        super().__init__()
        gate = nn.ModuleDict({"wg": nn.Linear(WIDTH, NUM_EXPERTS, bias=False)})
        experts = nn.ModuleDict({"deepspeed_experts": nn.ModuleList(copy.deepcopy(expert) for _ in range(NUM_EXPERTS))})
        self.deepspeed_moe = nn.ModuleDict({"gate": gate, "experts": experts})

    def forward(self, x):
        probabilities = self.deepspeed_moe.gate.wg(x).softmax(-1)
        top, chosen = probabilities.topk(2)
        weights = torch.zeros_like(probabilities).scatter(-1, chosen, top / top.sum(-1, keepdim=True))
        outputs = torch.stack([expert(x) for expert in self.deepspeed_moe.experts.deepspeed_experts], -1)
        shares = F.one_hot(chosen[..., 0], NUM_EXPERTS).float().mean((0, 1))
        return (outputs * weights.unsqueeze(-2)).sum(-1), NUM_EXPERTS * probabilities.mean((0, 1)) @ shares, None


def mixture(job):
    """Experts that differ from each other. `job` is None for the plain model."""
    expert = Mlp(job if job and job.splits_experts else None)
    if job is None:
        layer, first = PlainMoE(expert), 0
    else:
        options = {"k": 2, "drop_tokens": False, "top2_2nd_expert_sampling": False}
        layer = between_regions(dsbackend.moe.MoE(WIDTH, expert, NUM_EXPERTS, job.experts, **options), job)
        rank = dist.get_rank() // (job.tensor * job.automatic if job.splits_experts else 1)
        first = rank % job.experts * layer.num_local_experts
    with torch.no_grad():
        for number, own in enumerate(layer.deepspeed_moe.experts.deepspeed_experts, first):
            own.down_proj.weight.mul_(number - 1.5)
    return layer


class Block(nn.Module):
    def __init__(self, shape, job=None, mpu=None):
        super().__init__()
        self.norm_1, self.norm_2 = (between_regions(nn.LayerNorm(WIDTH), job) for _ in range(2))
        self.attention = Attention(shape.key_heads, job, mpu)
        self.mlp = mixture(job) if shape.experts else Mlp(job)
        self.balance_loss = 0.0

    def forward(self, x):
        x = x + self.attention(self.norm_1(x))
        output = self.mlp(self.norm_2(x))
        if isinstance(output, tuple):
            output, self.balance_loss, _ = output
        return x + output


class Model(nn.Module):
    """`shape` is the job whose model this is; `job` is None for the plain form."""

    def __init__(self, shape, job=None, mpu=None):
        super().__init__()
        torch.manual_seed(0)
        self.is_split, self.balance = bool(job and job.tensor > 1), shape.balance
        if self.is_split:
            dim = 1 if job.splits_norms else None
            self.embed_tokens = parallel.VocabParallelEmbedding(VOCABULARY, WIDTH, sequence_dim=dim)
        else:
            self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(shape, job, mpu) for _ in range(2))
        self.norm = between_regions(nn.LayerNorm(WIDTH), job)
        self.lm_head = linear("column", WIDTH, VOCABULARY, job, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids, labels):
        x = self.embed_tokens(ids)
        for block in self.blocks:
            x = block(x)
        logits = self.lm_head(self.norm(x))
        if self.is_split:
            loss = parallel.vocab_parallel_cross_entropy(logits, labels, vocab_size=VOCABULARY)
        else:
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return loss + self.balance * sum(block.balance_loss for block in self.blocks)


def batch(step, micro_batch, replica):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_batch + replica)
    return torch.randint(VOCABULARY, (2, 2, LENGTH), generator=generator).to(DEVICE).unbind()


def sgd(model):
    """Not Adam, which would hide a wrongly scaled gradient."""
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.2, momentum=0.9)


def train_plain(model, loss_of, num_replicas, steps=3):
    """One process, on the batches of all the replicas. `loss_of` takes the model and a batch."""
    optimizer, losses, norms = sgd(model.to(DEVICE)), [], []
    for step in range(steps):
        batches = [batch(step, micro, replica) for micro in range(ACCUMULATION) for replica in range(num_replicas)]
        loss = sum(loss_of(model, *each) for each in batches) / len(batches)
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    return Outcome(losses, norms, model.cpu().state_dict())


def expected(job, num_replicas):
    return train_plain(Model(job), lambda model, *each: model(*each), num_replicas, job.steps)


def config_for(stage, **more):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage},
        "log_level": "warning",
        **more,
    }


def train_engine(engine, loss_of, steps=range(3)):
    """`loss_of` gives this rank's term of its replica's loss."""
    losses, norms, mesh = [], [], engine.mesh
    for step in steps:
        total = torch.zeros((), device=DEVICE)
        for micro in range(ACCUMULATION):
            total += engine.backward(loss_of(engine, *batch(step, micro, mesh["dp"].rank))).detach()
            engine.step()
        dist.all_reduce(total, group=mesh.data.process_group)
        losses.append(total.item() / mesh["dp"].size)
        norms.append(float(engine.get_global_grad_norm()))
    return Outcome(losses, norms, full_state_dict(engine.module, mesh))


def make_engine(job):
    mpu = parallel.initialize_model_parallel(job.tensor, job.sequence) if job.tensor * job.sequence > 1 else None
    parallel.use_mpu(mpu)
    config = config_for(job.stage, tensor_parallel={"autotp_size": job.automatic})
    config["zero_optimization"] |= job.zero
    with dsbackend.zero.Init(dtype=torch.float32, enabled=job.zero_init and job.experts > 0):
        model = Model(job, job, mpu)
    if job.zero_init:
        dsbackend.zero.Init(module=model, dtype=torch.float32)
    return dsbackend.initialize(model=model, optimizer=sgd(model), config=config, mpu=mpu)[0]


def own_loss(engine, ids, labels):
    if (group := engine.mesh["sp"]).size == 1:
        return engine(ids, labels)
    return engine(*(tensor.chunk(group.size, 1)[group.rank] for tensor in (ids, labels))) / group.size


def train(job, load_from=None, save_to=None):
    with strict_transport(job.strict):
        try:
            engine = make_engine(job)
            if load_from:
                engine.load_checkpoint(load_from)
            outcome = train_engine(engine, own_loss, range(engine.global_steps, job.steps))
            if save_to:
                engine.save_checkpoint(save_to)
            return outcome
        finally:
            parallel.use_mpu(None)


def assert_same(outcomes, wanted):
    """In fp32 only the order of the sums differs."""
    for outcome in outcomes:
        count = len(outcome.losses)
        torch.testing.assert_close(outcome.losses, wanted.losses[-count:], rtol=2e-5, atol=1e-6)
        torch.testing.assert_close(outcome.norms, wanted.norms[-count:], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(dict(outcomes[0].weights), dict(wanted.weights), rtol=1e-4, atol=1e-5)


def refusal(work, *args, **kwargs):
    """The message of the error that `work` raises on this rank."""
    try:
        work(*args, **kwargs)
    except DsbackendError as error:
        return str(error)
    finally:
        parallel.use_mpu(None)
    return "nothing was refused"
