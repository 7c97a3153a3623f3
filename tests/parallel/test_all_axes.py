"""A stock model trains on drawn degrees of every axis, resumes on another draw, and merges to what one process gets."""

import random
from dataclasses import dataclass
from itertools import product
from math import prod

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend import checkpoint, parallel
from dsbackend.parallel.sequence.hugging_face import UlyssesSPAttentionHF
from dsbackend.patching.transformers import next_tokens
from dsbackend.pipe import DualPipeVModule, PipelineModule, from_causal_lm
from dsbackend.sharding.dims import divisors
from tests.parallel.sequence.test_models import leaving_no_registration
from tests.support import parallel_jobs as jobs
from tests.support.families import on_meta, padded_batch, tiny_model
from tests.support.integration_ranks import arguments, auto_config, run_client, token_rows
from tests.support.ranks import DEVICE, run_on_gpu, run_on_ranks
from tests.support.strict import strict_transport

QUICK_SEEDS = (0, 4)
MICRO_BATCHES = 8  # In a step, on all replicas together.
HEADS, EXPERTS, LAYERS = 4, 4, 4
WINDOWS = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"] * 2}
DENSE = ("qwen2", "gemma2")
FAMILIES = {
    "qwen2": WINDOWS,
    "gemma2": {"attn_logit_softcapping": None},
    "mixtral": {},
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen2_moe": {},
}


@dataclass(frozen=True)
class Draw:
    world: int
    stages: int = 1
    tensor: int = 1
    sequence: int = 1
    ring: int | None = None
    experts: int = 0
    shard_size: int = 0
    node_size: int = 1
    zero: int = 0
    offload: str = "none"
    fused: bool = False
    schedule: str = "1f1b"
    recompute: str = "no"
    is_meta: bool = False

    @property
    def replicas(self):
        return max(self.world // (self.stages * self.tensor * self.sequence), 1)

    def config(self, folder):
        offload = {"device": self.offload, "nvme_path": str(folder)}
        config = jobs.config_for(
            self.zero,
            gradient_accumulation_steps=MICRO_BATCHES // self.replicas,
            sequence_parallel_size=self.sequence,
            tensor_parallel={"autotp_size": self.tensor},
            expert_parallel={"enabled": self.experts > 0, "autoep_size": self.experts or 1},
            pipeline={"activation_checkpoint_interval": 2 * (self.recompute == "pipeline")},
            dsbackend={"fused_kernels": self.fused, "ring_size": self.ring},
        )
        config["dsbackend"] |= {} if self.schedule == "dualpipev" else {"pipeline_schedule": self.schedule}
        config["zero_optimization"] |= {
            "mics_shard_size": self.shard_size,
            "zero_hpz_partition_size": self.node_size,
            "offload_optimizer": offload,
            "offload_param": offload,
            "stage3_param_persistence_threshold": 32,
            "stage3_max_reuse_distance": 0,
        }
        return config


def draw(rng, world, has_experts):
    legal = [each for each in product((1, 2, 3, 4), (1, 2, 4), (1, 2, 4)) if world % prod(each) == 0]
    legal = [each for each in legal if MICRO_BATCHES % (world // prod(each)) == 0]
    stages, tensor, sequence = rng.choices(legal, [1 + 3 * sum(size > 1 for size in each) for each in legal])[0]
    data = world // (stages * tensor)
    shard_size = rng.choice([0, *divisors(data)])
    two_chunks = ["interleaved", "dualpipev"] if 2 * stages <= LAYERS + 2 else []
    return Draw(
        world,
        stages,
        tensor,
        sequence,
        ring=rng.choice([None, *(size for size in divisors(sequence) if HEADS // tensor % (sequence // size) == 0)]),
        experts=rng.choice([0, *(size for size in divisors(EXPERTS) if data * tensor % size == 0)]) * has_experts,
        shard_size=shard_size,
        node_size=rng.choice(divisors(shard_size or data)),
        zero=rng.choice([0, 1, 2, 3, 3]),
        offload=rng.choice(["none", "cpu", "nvme"]),
        fused=rng.random() < 0.5,
        schedule=rng.choice(["1f1b", "gpipe", "zero_bubble", *two_chunks]),
        recompute=rng.choice(["no", "model", "pipeline"]),
        is_meta=rng.random() < 0.5,
    )


def batches(step, replica=0, num_replicas=1):
    return [padded_batch(100 * step + index) for index in range(replica, MICRO_BATCHES, num_replicas)]


def own_arguments(inputs, labels, group):
    """This rank's chunk of a micro-batch. The mean of the ranks' losses is that of the micro-batch."""
    given = {**inputs, "labels": labels}
    if group.size > 1:
        targets = next_tokens(labels)
        given |= {"shift_labels": targets, "position_ids": torch.arange(labels.shape[1]).expand_as(labels)}
        given = {name: each.chunk(group.size, 1)[group.rank].contiguous() for name, each in given.items()}
        given["num_items_in_batch"] = (targets != -100).sum() / group.size
    return {name: each.to(DEVICE) for name, each in given.items()}


def start(drawn, folder):
    from transformers import AutoModelForCausalLM

    model = on_meta(folder / "first") if drawn.is_meta else AutoModelForCausalLM.from_pretrained(folder / "first")
    model.train()
    if drawn.recompute == "model":
        model.gradient_checkpointing_enable()
    if drawn.stages > 1:
        kind = DualPipeVModule if drawn.schedule == "dualpipev" else PipelineModule
        model = from_causal_lm(model, kind, num_stages=drawn.stages)
    return dsbackend.initialize(model=model, optimizer=jobs.sgd(model), config=drawn.config(folder))[0]


def train_step(engine, drawn, share=1):
    mesh = engine.mesh
    own = batches(engine.global_steps, mesh["dp"].rank, drawn.replicas)
    if drawn.stages > 1:
        return engine.train_batch(iter(own)).item()
    total = torch.zeros((), device=DEVICE)
    for inputs, labels in own:
        loss = engine(**own_arguments(inputs, labels, mesh["sp"]), use_cache=False).loss
        total += engine.backward(loss * share).detach()
        engine.step()
    dist.all_reduce(total)
    return total.item() / drawn.world


def train(drawn, folder, resumes):
    """The loss and the gradient norm of one step."""
    with strict_transport():
        try:
            engine = start(drawn, folder)
            if resumes:
                engine.load_checkpoint(folder / "saved")
            outcome = train_step(engine, drawn), float(engine.get_global_grad_norm())
            engine.save_checkpoint(folder / "saved")
            engine.destroy()
            return outcome
        finally:
            parallel.use_mpu(None)


def plain_step(model, optimizer, step):
    loss = sum(model(**inputs, labels=labels, use_cache=False).loss for inputs, labels in batches(step)) / MICRO_BATCHES
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), jobs.CLIP)
    optimizer.step()
    return loss.item(), norm.item()


def check(family, draws, is_tied, folder, run=run_on_ranks):
    model = tiny_model(family, **FAMILIES.get(family, {}), tie_word_embeddings=is_tied)
    model.save_pretrained(folder / "first")
    optimizer = jobs.sgd(model)
    for step, drawn in enumerate(draws):
        print(family, is_tied, drawn)  # It is shown if the test fails.
        found = run(train, drawn, folder, resumes=step > 0, world=drawn.world)
        torch.testing.assert_close(found, [plain_step(model, optimizer, step)] * drawn.world, rtol=1e-4, atol=0)
    checkpoint.merge(folder / "saved", folder / "merged")
    merged = type(model).from_pretrained(folder / "merged")
    torch.testing.assert_close(merged.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in QUICK_SEEDS else pytest.mark.slow) for seed in range(32)]
)
def test_drawn_degrees_match_one_process(seed, tmp_path):
    rng = random.Random(seed)
    family = rng.choice(list(FAMILIES))
    worlds = [4, 4] if seed in QUICK_SEEDS else rng.choices([4, 6, 8], [2, 1, 7], k=2)
    draws = [draw(rng, world, has_experts=family not in DENSE) for world in worlds]
    check(family, draws, rng.random() < 0.5, tmp_path)


@pytest.mark.slow
def test_a_model_whose_layers_need_the_full_sequence(tmp_path):
    check("qwen3_next", [Draw(4, stages=2, sequence=2, experts=2, zero=3, is_meta=True)], False, tmp_path)


def train_with_registered_attention(folder):
    """The mpu has only the sequence's ranks, and the config adds the tensor-parallel ones."""
    from transformers import AutoModelForCausalLM

    drawn = Draw(4, tensor=2, sequence=2, zero=2)
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    config = drawn.config(folder)
    del config["sequence_parallel_size"]
    with leaving_no_registration():
        mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=2)
        engine = dsbackend.initialize(model=model, optimizer=jobs.sgd(model), config=config, mpu=mpu)[0]
        assert engine.mesh["sp"].global_ranks == mpu.mesh["sp"].global_ranks
        # With an mpu, the losses of a sequence's ranks add up.
        return train_step(engine, drawn, share=1 / 2) * 2, float(engine.get_global_grad_norm())


@pytest.mark.slow
def test_tensor_parallelism_joins_a_registered_sequence_split(tmp_path):
    model = tiny_model("qwen2", **WINDOWS)
    model.save_pretrained(tmp_path)
    found = run_on_ranks(train_with_registered_attention, tmp_path, world=4)
    torch.testing.assert_close(found, [plain_step(model, jobs.sgd(model), 0)] * 4, rtol=1e-4, atol=0)


def train_with_the_trainer(folder, stage, sections, zero):
    """Its loader decides which ranks share a sample. All rows differ, and one step takes them all."""
    from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    plain = tiny_model("mixtral")
    rows = token_rows(8)
    loss = sum(plain(input_ids=row[None], labels=row[None], use_cache=False).loss for row in rows) / len(rows)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.SGD(plain.parameters(), lr=0.1).step()

    tensor_size = sections.get("tensor_parallel", {}).get("autotp_size", 1)
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 1}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 * tensor_size}
    options["parallelism_config"] = ParallelismConfig(
        sp_backend="deepspeed", sp_size=2, sp_handler=handler, dp_replicate_size=2 // tensor_size
    )
    args = arguments(TrainingArguments, folder / "end", auto_config(stage, **zero) | sections, **options)
    data = [{"input_ids": row, "labels": row, "position_ids": torch.arange(len(row))} for row in rows]
    with leaving_no_registration():
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(folder), args, train_dataset=data)
        trainer.train()
        trainer.save_model()
    dist.barrier()
    logged = trainer.state.log_history[0]
    torch.testing.assert_close([logged["loss"], logged["grad_norm"]], [loss.item(), norm.item()], rtol=1e-3, atol=0)
    return plain.state_dict()


TENSOR, EXPERT = {"tensor_parallel": {"autotp_size": 2}}, {"expert_parallel": {"enabled": True, "autoep_size": 2}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "sections", "zero"),
    [(1, TENSOR, {}), (3, TENSOR | EXPERT, {}), (2, EXPERT, {}), (3, EXPERT, {"mics_shard_size": 2})],
)
def test_the_trainer_combines_its_sequence_split_with_the_configs_axes(stage, sections, zero, tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    wanted, *_ = run_client(train_with_the_trainer, tmp_path, stage, sections, zero, world=4)
    saved = type(model).from_pretrained(tmp_path / "end")
    torch.testing.assert_close(saved.state_dict(), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_a_meta_model_trains_on_several_axes_on_a_gpu(tmp_path):
    drawn = Draw(4, stages=2, experts=2, shard_size=1, zero=3, offload="cpu", schedule="zero_bubble", is_meta=True)
    check("mixtral", [drawn], True, tmp_path, run=run_on_gpu)


@pytest.mark.parametrize(
    ("drawn", "advice"),
    [
        (Draw(4, stages=2, tensor=4), "over num_stages, 2: one of [1, 2]"),
        (Draw(4, tensor=2, sequence=4), "over tensor_parallel.autotp_size, 2: one of [1, 2]"),
        (Draw(4, stages=2, experts=4), "[1, 2]"),
        (Draw(4, stages=2, zero=1, shard_size=4), "2 data-parallel ranks: one of [1, 2]"),
        (Draw(4, zero=3, shard_size=2, node_size=4), "2 ranks of mics_shard_size: one of [1, 2]"),
    ],
)
def test_degrees_that_cannot_work_are_refused_with_ones_that_can(drawn, advice, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path / "first")
    for message in run_on_ranks(jobs.refusal, start, drawn, tmp_path, world=4):
        assert advice in message
