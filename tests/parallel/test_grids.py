"""2D, 2.5D and 3D tensor parallelism: the example GPT equals plain PyTorch in each, and resumes in any other."""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import dsbackend
from benchmarks.tensor_grids import Shape, count_alone, count_block
from dsbackend import parallel
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.linear import set_num_chunks
from dsbackend.parallel.pipeline.backward_weight import BackwardWeights
from dsbackend.parallel.tensor.grid import grid_degrees
from dsbackend.parallel.tensor.shards import local_shard
from dsbackend.pipe import LayerSpec, PipelineModule, PipeModelDataParallelTopology, TiedLayerSpec
from dsbackend.sharding.spec import spec_of
from examples.grid_gpt.model import GPT, Block, Embeddings, Sizes
from tests.support import parallel_jobs as jobs
from tests.support.commands import run_command
from tests.support.parallel_jobs import ACCUMULATION, LENGTH, VOCABULARY, assert_same, config_for, sgd
from tests.support.ranks import free_port, run_on_ranks
from tests.support.strict import strict_transport

slow = pytest.mark.slow
SIZES = Sizes(VOCABULARY, LENGTH, width=16, head_size=2)
SMALL = Shape(4, Sizes(length=8, width=128))


class Layout(NamedTuple):
    mode: str
    size: int
    depth: int | None = None
    stage: int = 0
    sequence_dim: int | None = 1
    overlaps: bool = False

    def start(self):
        return parallel.initialize_model_parallel(self.size, mode=self.mode, depth=self.depth)


class PlainGPT(nn.Module):
    """torch's own layers, drawn in the example's order and under its names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        width = SIZES.width
        self.embeddings = nn.ModuleDict()
        for name, count in (("tokens", VOCABULARY), ("positions", LENGTH)):
            self.embeddings[name] = nn.Embedding(count, width)
            nn.init.normal_(self.embeddings[name].weight, std=0.02)
        self.blocks = nn.ModuleList(nn.Module() for _ in range(SIZES.blocks))
        for block in self.blocks:
            block.attention_norm, block.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
            block.out, block.mlp_norm = nn.Linear(width, width), nn.LayerNorm(width)
            block.up, block.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embeddings.tokens.weight

    def forward(self, ids, labels):
        x = self.embeddings.tokens(ids) + self.embeddings.positions.weight
        for block in self.blocks:
            heads = (
                part.unflatten(-1, (-1, SIZES.head_size)) for part in block.qkv(block.attention_norm(x)).chunk(3, -1)
            )
            x = x + block.out(jobs.attend(*heads).flatten(2))
            x = x + block.down(F.gelu(block.up(block.mlp_norm(x))))
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def widened(ids, labels):
    """Four samples, since a grid of 8 ranks cuts a batch into four."""
    return torch.cat([ids, labels]), torch.cat([labels, ids.flip(1)])


def loss_of(model, *batch):
    return model(*widened(*batch))


def train(layout, steps, load_from=None, save_to=None):
    with strict_transport():
        mpu = layout.start()
        torch.manual_seed(0)
        model = GPT(replace(SIZES, sequence_dim=layout.sequence_dim))
        config = config_for(layout.stage, tensor_parallel={"tp_overlap_comm": layout.overlaps})
        engine = dsbackend.initialize(model=model, optimizer=sgd(model), config=config, mpu=mpu)[0]
        if load_from:
            engine.load_checkpoint(load_from)
        outcome = jobs.train_engine(engine, loss_of, range(engine.global_steps, steps))
        if save_to:
            engine.save_checkpoint(save_to)
    parallel.use_mpu(None)
    return outcome


def train_in_turn(layouts, world, folder):
    """Each layout takes one step, from the checkpoint of the one before."""
    for step, layout in enumerate(layouts):
        outcomes = run_on_ranks(
            train, layout, step + 1, folder / str(step - 1) if step else None, folder / str(step), world=world
        )
        assert_same(outcomes, jobs.train_plain(PlainGPT(), loss_of, world // layout.size, step + 1))


@pytest.mark.gpu
def test_four_ranks_train_as_one_process_and_resume_in_another_mode(tmp_path):
    layouts = [Layout("2d", 4, stage=1), Layout("1d", 4, stage=3, overlaps=True), Layout("2.5d", 4, depth=4)]
    train_in_turn([*layouts, Layout("2d", 4, stage=3, sequence_dim=None, overlaps=True)], 4, tmp_path)


@slow
def test_eight_ranks_resume_from_each_mode_in_each_other(tmp_path):
    flat, copying, cube = Layout("1d", 8), Layout("2.5d", 8, depth=2), Layout("3d", 8)
    order = [cube, copying, flat, cube, flat, copying, cube]
    layouts = [each._replace(stage=step % 4, overlaps=step > 3) for step, each in enumerate(order)]
    train_in_turn([*layouts, cube._replace(sequence_dim=None)], 8, tmp_path)


@slow
def test_a_grid_combines_with_data_parallelism_at_every_stage(tmp_path):
    train_in_turn([Layout("2d", 4, stage=stage) for stage in range(4)], 8, tmp_path / "flat")
    train_in_turn([Layout("3d", 8, stage=3), Layout("2.5d", 8, depth=2, stage=2)], 16, tmp_path / "deep")


def start_from_different_seeds(uses_init):
    mpu = Layout("2d", 4).start()
    torch.manual_seed(dist.get_rank())
    layer = parallel.RowParallelLinear(4, 4)
    dsbackend.zero.Init(module=layer, dtype=torch.float32, mpu=mpu, enabled=uses_init)
    dsbackend.initialize(model=layer, config=config_for(3 * uses_init), mpu=mpu)
    parallel.use_mpu(None)
    with dsbackend.zero.GatheredParameters(layer.bias):
        return layer.bias.tolist()


@pytest.mark.parametrize("uses_init", [False, True])
def test_the_copies_of_a_shard_start_equal(uses_init):
    biases = run_on_ranks(start_from_different_seeds, uses_init, world=4)
    assert biases[:2] == biases[2:]
    assert biases[0] != biases[1]


def count_on_real_ranks(layout):
    counts = count_block(layout.start().mesh, SMALL)
    parallel.use_mpu(None)
    return counts


def test_the_benchmark_counts_what_real_ranks_send_and_keep():
    real = run_on_ranks(count_on_real_ranks, Layout("2d", 4), world=4)[0]
    assert run_on_ranks(count_alone, 4, "2d", None, SMALL, world=1) == [real]
    hidden = SMALL.batch * SMALL.sizes.length * SMALL.sizes.width * 2
    # Each layer's input travels three times and its output twice, and a rank sends a quarter of each.
    assert real.sent == pytest.approx(hidden * (3 * (1 + 1 + 1 + 4) + 2 * (3 + 1 + 4 + 1)) / 4, rel=0.02)


def head(embeddings, x):
    return embeddings.head(x)


class TiedEmbeddings(Embeddings):
    def __init__(self):
        super().__init__(SIZES)
        with torch.random.fork_rng():
            self.head = parallel.ColumnParallelLinear(SIZES.width, VOCABULARY, bias=False, sequence_dim=1)
        self.head.weight = self.tokens.weight


def train_pipeline(layout, schedule, stage):
    layout.start()
    tied = partial(TiedLayerSpec, "embeddings", TiedEmbeddings, tied_weight_attr=["tokens.weight", "positions.weight"])
    norm = LayerSpec(parallel.ParallelLayerNorm, SIZES.width, sequence_dim=1)
    module = PipelineModule(
        [tied(), LayerSpec(Block, SIZES), LayerSpec(Block, SIZES), norm, tied(forward_fn=head)],
        topology=PipeModelDataParallelTopology(2, layout.size, dist.get_world_size() // 2 // layout.size),
        loss_fn=partial(parallel.vocab_parallel_cross_entropy, vocab_size=VOCABULARY),
        partition_method="type:Block",
    )
    plain = PlainGPT()
    sources = {"tied_modules.embeddings": plain.embeddings, "1": plain.blocks[0], "2": plain.blocks[1], "3": plain.norm}
    with parallel.gathered_slices(module.parameters()), torch.no_grad():
        for prefix, source in sources.items():
            for name, values in source.named_parameters(prefix):
                if name in (own := dict(module.named_parameters())):
                    own[name].copy_(values)
    config = config_for(stage, train_micro_batch_size_per_gpu=4, dsbackend={"pipeline_schedule": schedule})
    engine = dsbackend.initialize(model=module, optimizer=sgd(module), config=config)[0]
    batches = (widened(*jobs.batch(step, micro, 0)) for step in range(3) for micro in range(ACCUMULATION))
    results = [(engine.train_batch(batches).item(), float(engine.get_global_grad_norm())) for _ in range(3)]
    axes = engine.mesh.dims.resolve("tp")
    parallel.use_mpu(None)
    return *map(list, zip(*results, strict=True)), axes


@slow
@pytest.mark.parametrize(
    ("layout", "world", "schedule", "stage"),
    [
        (Layout("2d", 4), 8, "1f1b", 1),
        (Layout("2d", 4), 8, "zero_bubble", 3),
        (Layout("2.5d", 8, depth=2), 16, "zero_bubble", 2),
        (Layout("3d", 8), 16, "zero_bubble", 1),
    ],
)
def test_a_grid_combines_with_a_pipeline(layout, world, schedule, stage):
    wanted = jobs.train_plain(PlainGPT(), loss_of, 1)
    for losses, norms, axes in run_on_ranks(train_pipeline, layout, schedule, stage, world=world):
        torch.testing.assert_close((losses, norms), wanted[:2], rtol=1e-4, atol=1e-6)
        assert axes == list(grid_degrees(layout.size, layout.mode, layout.depth))


def layers_of_odd_widths(layout):
    """Sequence first, with replicated code at both ends, and with deferred weight gradients."""
    mesh, first = layout.start().mesh, {"sequence_dim": 0}
    torch.manual_seed(0)
    split = nn.ModuleList([parallel.RowParallelLinear(5, 7, input_is_parallel=False, **first)])
    split += [parallel.ParallelRMSNorm(7, **first), parallel.ParallelLayerNorm(7, bias=False, **first)]
    split += [parallel.ColumnParallelLinear(7, 9, gather_output=True, **first)]
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 7), nn.RMSNorm(7, 1e-6), nn.LayerNorm(7, bias=False), nn.Linear(7, 9))
    x = torch.randn(6, 4, 5, requires_grad=True)
    wanted = plain[2:](plain[:2](x).cumsum(0) + 30)
    wanted.sin().sum().backward()
    wanted_gradient, x.grad = x.grad, None

    with BackwardWeights(split, {split[0].weight, split[3].weight}).collecting() as adders:
        hidden = parallel.gather_sequence(split[1](split[0](x)), 0).cumsum(0) + 30
        found = split[3](split[2](parallel.split_hidden(hidden, 0)))
        found.sin().sum().backward()
    assert len(adders) == 2
    for add in adders.values():
        add()
    torch.testing.assert_close((found, x.grad), (wanted, wanted_gradient), rtol=1e-4, atol=1e-4)
    for param, full in zip(split.parameters(), plain.parameters(), strict=True):
        for axis in spec_of(param).partial_axes:
            mesh[axis].all_reduce(param.grad, "a gradient").wait()
        torch.testing.assert_close(param.grad, local_shard(full.grad, spec_of(param), mesh), rtol=1e-4, atol=1e-4)
    with parallel.gathered_slices(split.parameters()):
        torch.testing.assert_close(split.state_dict(), plain.state_dict())
    parallel.use_mpu(None)


@pytest.mark.parametrize("layout", [Layout("2d", 4), pytest.param(Layout("3d", 8), marks=slow)])
def test_layers_of_any_width_match_torch(layout):
    run_on_ranks(layers_of_odd_widths, layout, world=layout.size)


def chunked_layers(shape, sequence_dim):
    Layout("2d", 4).start()
    models, options = [], {"sequence_dim": sequence_dim}
    column, row = (partial(kind, **options) for kind in (parallel.ColumnParallelLinear, parallel.RowParallelLinear))
    for first, second in ((column, row), (nn.Linear, nn.Linear)):
        torch.manual_seed(0)
        models.append(nn.Sequential(first(5, 7), nn.Tanh(), second(7, 3)))
    split, plain = models
    for layer in split:
        set_num_chunks(layer, 4)
    x = torch.randn(*shape, 5, requires_grad=True)
    outputs = parallel.gather_hidden(split(parallel.split_hidden(x, sequence_dim)), sequence_dim), plain(x)
    parallel.use_mpu(None)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), x)) for y in outputs))


@pytest.mark.parametrize(
    ("shape", "sequence_dim"), [((2, 10), 1), ((10, 2), 1), ((10, 2), 0), ((2, 2), 1), ((2, 5), None), ((10,), None)]
)
def test_chunks_keep_the_order_of_the_tokens(shape, sequence_dim):
    run_on_ranks(chunked_layers, shape, sequence_dim, world=4)


def test_a_size_that_makes_no_grid_is_refused_with_those_that_do():
    for arguments, message in {
        (8, "2d", None): r"q x q ranks.*\[4, 9, 16\]",
        (4, "3d", None): r"q x q x q ranks.*\[8, 27, 64\]",
        (8, "2.5d", 4): r"depth from \[2, 8\]",
        (8, "2.5d", None): r"depth from \[2, 8\]",
        (4, "2d", 2): "only the mode '2.5d'",
        (4, "4d", None): "should be one of",
    }.items():
        with pytest.raises(ConfigError, match=message):
            grid_degrees(*arguments)


def misuse_a_grid():
    Layout("2d", 4).start()
    model = GPT(SIZES)
    ids = torch.zeros(4, LENGTH, dtype=torch.long)
    with pytest.raises(UsageError, match="a multiple of 2"):
        model(ids[:3], ids[:3])
    with pytest.raises(IndexError, match="label 99"):
        model(ids, ids.index_fill(0, torch.tensor(0), 99))
    with pytest.raises(UnsupportedError, match="ParallelLayerNorm"):
        parallel.mark_sequence_sharded(nn.LayerNorm(4))
    with pytest.raises(ConfigError, match="does not divide the 3 heads"):
        parallel.ColumnParallelLinear(4, 6, head_size=2)
    with pytest.raises(ConfigError, match="Count from the first dimension"):
        parallel.RowParallelLinear(4, 4, sequence_dim=-3)
    head = parallel.ColumnParallelLinear(4, 6, sequence_dim=0)
    logits = head(parallel.split_hidden(torch.ones(LENGTH, 4, 4), 0))
    with pytest.raises(UsageError, match="different orders"):
        parallel.vocab_parallel_cross_entropy(logits.flatten(0, 1), ids.T.flatten())
    Layout("2.5d", 4, depth=4).start()
    with pytest.raises(IndexError, match="id 9 is outside"):
        parallel.VocabParallelEmbedding(8, 4)(ids.index_fill(0, torch.tensor(0), 9))
    with pytest.raises(ConfigError, match="mpu that they were built with"):
        dsbackend.initialize(model=model, config=config_for(0), mpu=Layout("1d", 4).start())
    parallel.use_mpu(None)


def test_a_misuse_is_refused_on_every_rank():
    run_on_ranks(misuse_a_grid, world=4)


@slow
def test_the_example_resumes_in_another_mode(tmp_path):
    example = Path(__file__).parents[2] / "examples/grid_gpt"

    def losses(world, *flags):
        launcher = [sys.executable, "-m", "dsbackend", "run", "--num_gpus", world, "--master_port", free_port()]
        script = [example / "train.py", "--deepspeed_config", example / "ds_config.json", *flags]
        status, output = run_command([*launcher, *script], tmp_path, deadline=300)
        assert status == 0, output
        return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]

    wanted = losses(1, "--output_dir=alone", "--max_steps=10")
    found = losses(4, "--mode=2d", "--max_steps=5") + losses(8, "--mode=3d", "--max_steps=10")
    assert found == pytest.approx(wanted, abs=2e-4)
    assert wanted[1] < 4.5  # A guess among 256 bytes scores 5.5.
