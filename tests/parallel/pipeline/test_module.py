"""Partitioning, topologies and the engine's calls, with the real DeepSpeed as the oracle."""

import time
from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dsbackend
from dsbackend.parallel.pipeline.partition import partition_balanced
from dsbackend.pipe import LayerSpec, PipelineModule
from tests.support.pipeline_jobs import Job, loss_fn, make_layers
from tests.support.ranks import Ranks, run_on_ranks, run_on_redirected_ranks
from tests.support.real_deepspeed import use_real_deepspeed


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=4, max_size=10), st.integers(1, 4))
def test_a_balanced_partition_is_the_optimum(weights, count):
    def cost(bounds):
        sums = [sum(weights[start:stop]) for start, stop in pairwise(bounds)]
        return max(sums), sum(total**2 for total in sums)

    every = [[0, *cuts, len(weights)] for cuts in combinations(range(1, len(weights)), count - 1)]
    found = partition_balanced(weights, count)
    assert found in every
    assert cost(found) == min(map(cost, every))


class Slow(nn.Module):
    def forward(self, value):
        time.sleep(0.03)
        return value


class Counted(nn.Linear):
    built = 0

    def __init__(self):
        super().__init__(2, 2)
        Counted.built += 1


def partition_by_time():
    layers = [LayerSpec(Slow), LayerSpec(Slow), nn.BatchNorm1d(2), torch.tanh, nn.Dropout()]
    sample, before = (torch.randn(3, 2), torch.randn(3, 2)), torch.get_rng_state()
    module = PipelineModule(layers, 2, partition_method="profile", sample_batch=sample)
    assert torch.equal(torch.get_rng_state(), before)
    assert layers[2].num_batches_tracked == 0
    assert layers[2].weight.grad is None
    return module.parts


def test_profile_partitions_by_time_and_changes_nothing():
    assert run_on_ranks(partition_by_time) == [[0, 1, 5]] * 2


def count_built():
    Counted.built = 0
    PipelineModule([LayerSpec(Counted)] * 5, 2, partition_method="uniform")
    return Counted.built


def test_a_stage_builds_only_its_own_layers():
    assert run_on_ranks(count_built) == [3, 2]


def unembed(module, hidden):
    return hidden @ module.weight.t()


def use_the_api(method, seed_layers, dual):
    import deepspeed
    from deepspeed.pipe import DualPipeVModule, LayerSpec, PipelineModule, TiedLayerSpec
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    torch.manual_seed(3)
    layers = [TiedLayerSpec("embed", nn.Embedding, 11, 6), LayerSpec(nn.Linear, 6, 9), LayerSpec(nn.ReLU)]
    layers += [LayerSpec(nn.Linear, 9, 9), LayerSpec(nn.Dropout, 0.3 * seed_layers), torch.tanh]
    layers += [LayerSpec(nn.Linear, 9, 6), TiedLayerSpec("embed", nn.Embedding, 11, 6, forward_fn=unembed)]
    kind = DualPipeVModule if dual else PipelineModule
    module = kind(layers, num_stages=2, loss_fn=loss_fn, partition_method=method, seed_layers=seed_layers)
    data = torch.utils.data.TensorDataset(*torch.randint(11, (2, 12, 3), generator=torch.Generator().manual_seed(0)))
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0}
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    engine.set_dataloader(deepspeed.utils.RepeatingLoader(torch.utils.data.DataLoader(data, 2)))

    def batches():
        return iter(torch.utils.data.DataLoader(data, 2))

    losses = [engine.train_batch().item() for _ in range(2)]
    loss, logits = engine.eval_batch(batches(), return_logits=True)
    count = 4 if dual else 6  # DeepSpeed's DualPipeV fails with another count than in training.
    each = engine.eval_batch(batches(), reduce_output=None, bcast_loss=False, num_micro_batches=count)
    engine.total_loss = None  # DeepSpeed would add the outputs to the earlier losses.
    outputs = engine.eval_batch(batches(), compute_loss=False)
    losses += [loss.item(), engine.train_batch().item()]
    topology, grid = PipeModelDataParallelTopology(2, 3, 2), engine.grid
    facts = [
        module.parts,
        [module.stage_owner(index) for index in range(8)],
        (engine.is_first_stage(), engine.is_last_stage(), engine.global_steps, engine.global_samples),
        (grid.get_stage_id(), grid.get_model_parallel_world_size(), grid.stage_to_global(1), grid.pp_group),
        [topology.get_axis_comm_lists(axis) for axis in ("pipe", "data", "model", "other")],
        (topology.get_rank_repr(10), topology.filter_match(pipe=1, model=2), tuple(topology.get_coord(7))),
    ]
    return facts, [losses, logits, each, outputs, dict(module.state_dict())]


@pytest.fixture(scope="module")
def real_ranks():
    with Ranks(2, timeout=20, setup=use_real_deepspeed) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("method", "seed_layers", "dual"),
    [("parameters", False, False), ("uniform", True, False), ("type:linear|embed", False, True)],
)
def test_same_as_deepspeed(real_ranks, method, seed_layers, dual):
    ours = run_on_redirected_ranks(use_the_api, method, seed_layers, dual)
    theirs = real_ranks.run(use_the_api, method, seed_layers, dual)
    for (facts, values), (their_facts, their_values) in zip(ours, theirs, strict=True):
        assert facts == their_facts
        torch.testing.assert_close(values, their_values)


class Reporting(PipelineModule):
    def get_additional_losses(self):
        return {"twice": 2 * self.latest}


def train_on_a_dataset():
    def squared_error(outputs, labels):
        module.latest = nn.functional.mse_loss(outputs, labels)
        return module.latest

    torch.manual_seed(0)
    # The first stage has nothing to train, and the second starts in place.
    layers = [torch.tanh, nn.Identity(), nn.ReLU(inplace=True), nn.Linear(2, 2)]
    data = [{"x": x, "y": y} for x, y in torch.randn(6, 2, 2)]
    expected = [nn.functional.mse_loss(layers[3](item["x"].tanh().relu()), item["y"]).item() for item in data]
    module = Reporting(layers, 2, loss_fn=squared_error, partition_method="uniform")
    config = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    config["optimizer"] = {"type": "Adam", "params": {"lr": 0.0}}
    engine, *_ = dsbackend.initialize(model=module, config=config, training_data=data)
    engine.set_batch_fn(lambda item: (item["x"], item["y"]))
    assert engine.train_batch().item() == pytest.approx(sum(expected[:4]) / 4)
    engine.set_train_batch_size(3)
    assert engine.train_batch().item() == pytest.approx(sum(expected[4:] + expected[:1]) / 3)
    assert engine.get_additional_losses()["twice"].item() == pytest.approx(2 * engine.agg_train_loss.item())


def test_a_dataset_is_read_in_order_and_repeats():
    run_on_ranks(train_on_a_dataset)


def interleave_built_specs():
    torch.manual_seed(torch.distributed.get_rank())
    module = PipelineModule([LayerSpec(nn.BatchNorm1d, 3) for _ in range(4)], 2)
    for tensor in module.state_dict().values():
        tensor.random_(1, 100)
    module.forward_funcs[-1].bias.requires_grad_(False)

    def snapshot():
        return {name: (t.tolist(), t.requires_grad) for name, t in module.state_dict(keep_vars=True).items()}

    before = snapshot()
    config = {**Job("interleaved").config(), "optimizer": {"type": "Adam"}}
    engine, *_ = dsbackend.initialize(model=module, model_parameters=module.parameters(), config=config)
    assert set(engine.optimizer.param_groups[0]["params"]) == set(module.parameters())
    return before, snapshot()


def test_layers_take_their_values_along_when_the_config_interleaves_them():
    (before_0, after_0), (before_1, after_1) = run_on_ranks(interleave_built_specs)
    assert {name[0] for name in after_0} == {"0", "2"}
    assert after_0 | after_1 == before_0 | before_1


def evaluate(job):
    return job.start().eval_batch(job.batches(0, 0)).item()


@pytest.mark.parametrize("schedule", ["interleaved", "zero_bubble"])
def test_evaluation_at_stage_3(schedule):
    job, model = Job(schedule, zero=3), nn.Sequential(*make_layers())
    expected = sum(loss_fn(model(tokens), labels).item() for tokens, labels in job.batches(0, 0)) / 4
    assert run_on_ranks(evaluate, job) == pytest.approx([expected] * 2)
