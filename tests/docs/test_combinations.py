"""Each cell of docs/combinations.md: a "yes" trains as one process of plain PyTorch does, and a "no" is refused."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import dsbackend
from dsbackend import parallel
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.pipe import LayerSpec, PipelineModule, PipeModelDataParallelTopology
from tests.docs.pages import tables
from tests.support import parallel_jobs as jobs
from tests.support.pipeline_jobs import loss_fn
from tests.support.ranks import run_on_ranks

SPLITTING = {"Pipeline", "Tensor, automatic", "Tensor, layers", "Sequence"}  # Each has a degree of 2 here.
OPTIMIZERS = {
    "Optimizers with a kernel": partial(torch.optim.SGD, lr=0.2, momentum=0.9),
    "Elementwise optimizers": partial(torch.optim.RMSprop, lr=0.01, eps=0.01),
    "Full-tensor optimizers": partial(torch.optim.Adafactor, lr=0.05),
}
SETTINGS = {
    "Stage 1": {"stage": 1},
    "Stage 2": {"stage": 2},
    "Stage 3": {"stage": 3},
    "`zero.Init`": {"stage": 3},
    "hpZ": {"stage": 3, "zero_hpz_partition_size": 2},
    "Shard groups": {"stage": 3, "mics_shard_size": 2},
    "Offload to `cpu`": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
    "Offload to `nvme`": {"stage": 3, "offload_optimizer": {"device": "nvme"}, "offload_param": {"device": "nvme"}},
}
KNOWN = {*SPLITTING, *OPTIMIZERS, *SETTINGS, "Data", "Experts", "16-bit master weights", "Fused kernels"}


def cells():
    for headings, *rows in tables("docs/combinations.md"):
        if not headings[0]:
            for feature, *answers in rows:
                for other, answer in zip(headings[1:], answers, strict=True):
                    if answer:
                        yield pytest.param({feature, other}, answer, id=f"{feature} + {other}")


class Layer(nn.Module):
    """It has the same weights whichever rank builds it."""

    def __init__(self, seed, make):
        super().__init__()
        torch.manual_seed(seed)
        self.inner = make()

    def forward(self, x):
        return self.inner(x)


def layer_specs(shape, job=None, mpu=None):
    block = partial(jobs.Block, shape, job, mpu)
    first = partial(nn.Embedding, jobs.VOCABULARY, jobs.WIDTH)
    last = partial(nn.Linear, jobs.WIDTH, jobs.VOCABULARY)
    return [LayerSpec(Layer, seed, make) for seed, make in enumerate([first, block, block, last])]


def job_for(features):
    def degree(name):
        return 2 if name in features else 1

    return jobs.Job(
        automatic=degree("Tensor, automatic"),
        tensor=degree("Tensor, layers"),
        sequence=degree("Sequence"),
        experts=2 if "Experts" in features else 0,
        splits_experts="Tensor, automatic" in features,
    )


def optimizer_for(features, model):
    name = next((name for name in OPTIMIZERS if name in features), "Optimizers with a kernel")
    return OPTIMIZERS[name](model.parameters())


def config_for(features, job, folder):
    config = jobs.config_for(0, tensor_parallel={"autotp_size": job.automatic}, sequence_parallel_size=job.sequence)
    zero = config["zero_optimization"]
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    for feature in sorted(features & SETTINGS.keys()):
        zero |= SETTINGS[feature]
    for section in {"offload_optimizer", "offload_param"} & zero.keys():
        zero[section] = {**zero[section], "nvme_path": str(folder)}
    if "16-bit master weights" in features:
        config["bf16"] = {"enabled": True, "bf16_master_weights_and_grads": True}
        zero["stage"] = zero["stage"] or 2
    return config | {"dsbackend": {"fused_kernels": "Fused kernels" in features}}


def start(features, folder):
    job = job_for(features)
    mpu = parallel.initialize_model_parallel(job.tensor, job.sequence) if job.tensor * job.sequence > 1 else None
    specs = layer_specs(job, job, mpu)
    if "Pipeline" in features:
        mpu = None
    parallel.use_mpu(mpu)
    with dsbackend.zero.Init(dtype=torch.float32) if "`zero.Init`" in features else nullcontext():
        if "Pipeline" in features:
            topology = PipeModelDataParallelTopology(
                2, job.tensor, torch.distributed.get_world_size() // 2 // job.tensor
            )
            model = PipelineModule(specs, topology=topology, loss_fn=loss_fn, partition_method="uniform")
        else:
            model = nn.Sequential(*(spec.build() for spec in specs))
    options = {"optimizer": optimizer_for(features, model), "config": config_for(features, job, folder), "mpu": mpu}
    return dsbackend.initialize(model=model, **options)[0]


def train(features, folder):
    """The gradient norm of each step, or None if the job is refused."""
    try:
        try:
            engine = start(features, folder)
        except (ConfigError, UnsupportedError):
            return None
        sequence, norms = engine.mesh["sp"], []
        for step in range(3):
            batches = [jobs.batch(step, micro, engine.mesh["dp"].rank) for micro in range(jobs.ACCUMULATION)]
            if "Pipeline" in features:
                engine.train_batch(iter(batches))
            else:
                for batch in batches:
                    ids, labels = (tensor.chunk(sequence.size, 1)[sequence.rank] for tensor in batch)
                    engine.backward(loss_fn(engine(ids), labels) / sequence.size)
                    engine.step()
            norms.append(engine.get_global_grad_norm().item())
        engine.destroy()
        return norms
    finally:
        parallel.use_mpu(None)


def train_plain(features, num_replicas):
    model = nn.Sequential(*(spec.build() for spec in layer_specs(job_for(features))))
    optimizer = optimizer_for(features, model)
    norms = []
    for step in range(3):
        batches = [jobs.batch(step, micro, rank) for micro in range(jobs.ACCUMULATION) for rank in range(num_replicas)]
        optimizer.zero_grad()
        (sum(loss_fn(model(ids), labels) for ids, labels in batches) / len(batches)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), jobs.CLIP).item())
        optimizer.step()
    return norms


@pytest.mark.slow
@pytest.mark.parametrize(("features", "answer"), list(cells()))
def test_a_cell_is_true(tmp_path, features, answer):
    assert features <= KNOWN
    world = 8 if features & {"hpZ", "Shard groups"} and features & SPLITTING else 4  # They need two groups of two.
    outcomes = run_on_ranks(train, features, tmp_path, world=world)
    if answer == "no":
        assert outcomes == [None] * world
        return
    assert answer == "yes"
    assert None not in outcomes
    # The later norms depend on the updates. In fp32 only the order of the sums differs; bf16 has 8 bits.
    tolerance = 0.05 if "16-bit master weights" in features else 2e-4
    wanted = train_plain(features, world >> len(features & SPLITTING))
    torch.testing.assert_close(outcomes, [wanted] * world, rtol=tolerance, atol=0)
