"""`zero.Init`, `GatheredParameters` and `safe_get_*`: parameters as programs see them."""

import copy
import io
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dsbackend import utils, zero
from dsbackend.errors import UsageError
from tests.support.jobs import Job, TinyModel, assert_same_run, batch, train, whole_weights, with_plain_torch
from tests.support.ranks import DEVICE, run_on_ranks
from tests.support.strict import strict_transport

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])


def built_sharded():
    with zero.Init(dtype=torch.float32):
        return TinyModel(seed=dist.get_rank())


def train_from_init(stage):
    with strict_transport():
        return train(Job(model=built_sharded).start(stage), Job())


@pytest.mark.parametrize("stage", [1, 3])
def test_a_model_built_under_init_trains_from_rank_0s_values(stage):
    for run in run_on_ranks(train_from_init, stage, world=3):
        assert_same_run(run, with_plain_torch(Job(), 3))


def watch_construction():
    constructor = nn.Linear.__init__
    with zero.Init(config_dict_or_path={"train_batch_size": "auto", "bf16": {"enabled": True}}):

        class DefinedWithin(nn.Linear):
            def __init__(self):
                super().__init__(5, 3)
                assert self.weight.numel() == 15
                self.register_buffer("positions", torch.arange(300) / 300)

        layers = [DefinedWithin(), nn.Linear(3, 3)]
        with zero.Init(enabled=False):
            layers.append(nn.Linear(2, 2))
        stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2, enable_nested_tensor=False)
    weight = layers[0].weight
    assert (weight.numel(), weight.ds_shape, weight.ds_numel, weight.dtype) == (0, (3, 5), 15, torch.bfloat16)
    assert (weight.ds_status, weight.partition_numel()) == (zero.ZeroParamStatus.NOT_AVAILABLE, 8)
    assert layers[0].positions.dtype == torch.float32
    assert weight.ds_id < layers[1].weight.ds_id
    assert nn.Linear.__init__ is constructor
    assert nn.Linear(2, 2).weight.dtype == torch.float32

    first, second = (layer.linear1.weight for layer in stack.layers)
    with zero.GatheredParameters([first, second]):
        assert first is not second
        assert first.shape == (8, 4)
        assert torch.equal(first, second)


def test_init_shards_each_module_as_its_constructor_ends():
    run_on_ranks(watch_construction)


def edit_gathered(has_engine):
    with strict_transport():
        model = Job().start(3).module if has_engine else built_sharded()
        weight, bias = model.blocks[1].up.weight, model.blocks[1].up.bias
        before = whole_weights(model)
        with zero.GatheredParameters({weight, bias}):
            kept = weight.detach()
            with zero.GatheredParameters(weight, modifier_rank=1):
                weight.data.fill_(dist.get_rank() + 5)
            assert weight.eq(6).all()
            bias.data.zero_()
        with zero.GatheredParameters(bias):
            bias.data.add_(dist.get_rank())  # Ranks differ in this write, so it is dropped.
        with zero.GatheredParameters(weight):
            weight.data = weight.data.add(1).half()
        assert weight.numel() == bias.numel() == 0
        assert kept.eq(6).all()
        before["blocks.1.up.weight"].fill_(6)
        before["blocks.1.up.bias"].zero_()
        torch.testing.assert_close(whole_weights(model), before)
        with pytest.raises(UsageError, match="modifier_rank is 2"), zero.GatheredParameters(weight, modifier_rank=2):
            pass


@pytest.mark.gpu
@pytest.mark.parametrize("has_engine", [False, True])
def test_gathers_nest_and_keep_the_writes_of_all_ranks_or_of_the_modifier(has_engine):
    run_on_ranks(edit_gathered, has_engine)


def generate_unevenly():
    engine, tokens = Job().start(3), batch(0, 0)[0]
    with zero.GatheredParameters(engine.parameters()), torch.no_grad():
        for _ in range(1 + 2 * dist.get_rank()):
            torch.testing.assert_close(engine(tokens), TinyModel()(tokens))
    return train(engine, Job())


def test_under_a_whole_gather_ranks_may_run_different_numbers_of_forwards():
    assert_same_run(run_on_ranks(generate_unevenly)[1], with_plain_torch(Job(), 2))


def call_parts_directly():
    model, plain, x = Job().start(3).module, TinyModel(), torch.randn(2, 13)
    for name in ("head", "blocks.1", "blocks.2.norm"):
        with torch.no_grad():
            torch.testing.assert_close(model.get_submodule(name)(x), plain.get_submodule(name)(x))
        assert all(param.numel() == 0 for param in model.parameters())


def test_any_submodule_can_be_called_by_itself():
    run_on_ranks(call_parts_directly)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.arange(8.0))

    def forward(self, length):
        return self.table[:length]


def keep_aliases():
    engine = Job(model=lambda: nn.Sequential(Positions())).start(3)
    output = engine(3)
    tied = Job().start(3)
    loss = Job.loss(tied, 0, 0)
    state = tied.module.state_dict()
    tied.backward(loss)
    assert output.tolist() == [0, 1, 2]
    torch.testing.assert_close(state["head.bias"], TinyModel().head.bias.detach())


def test_no_alias_of_a_released_buffer_is_handed_out():
    run_on_ranks(keep_aliases)


def copy_the_model(stage):
    model, tokens = Job().start(stage).module, batch(0, 0)[0]
    with zero.GatheredParameters(model.parameters()):
        twin, file = copy.deepcopy(model), io.BytesIO()
        if stage < 3:
            torch.save(model, file)
            assert file.tell() < 40_000
    torch.testing.assert_close(twin(tokens), TinyModel()(tokens))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_copy_of_the_model_is_a_plain_model(stage):
    run_on_ranks(copy_the_model, stage)


def use_a_weight_in_the_loss():
    engine = Job().start(3)
    with pytest.raises(UsageError, match="GatheredParameters"):
        Job.loss(engine, 0, 0) + engine.blocks[0].up.weight.square().sum()
    engine.zero_grad()
    return train(engine, Job())


def test_a_released_weight_in_the_loss_is_explained_and_training_can_go_on():
    assert_same_run(run_on_ranks(use_a_weight_in_the_loss)[0], with_plain_torch(Job(), 2))


def with_gradient_penalty(model, step, slot):
    module = getattr(model, "module", model)
    x = torch.full((2, 13), 0.1 * slot, device=DEVICE).add(torch.arange(13, device=DEVICE)).requires_grad_()
    (slope,) = torch.autograd.grad(module.blocks[1](x).square().sum(), x, create_graph=True)
    return Job.loss(model, step, slot) + 1e-3 * slope.square().sum()


def train_job(job, stage):
    with strict_transport():
        return train(job.start(stage), job)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_a_gradient_penalty_differentiates_through_a_backward(stage):
    job = Job(loss=with_gradient_penalty)
    assert_same_run(run_on_ranks(train_job, job, stage)[0], with_plain_torch(job, 2))


def read_and_write_state(stage):
    engine, plain = Job().start(stage), TinyModel().to(DEVICE)
    weight, twin = engine.blocks[1].down.weight, plain.blocks[1].down.weight
    engine.backward(Job.loss(engine, 0, dist.get_rank()))
    (sum(Job.loss(plain, 0, slot) for slot in range(dist.get_world_size())) / dist.get_world_size()).backward()
    torch.testing.assert_close(utils.safe_get_full_grad(weight), twin.grad)

    utils.safe_update_full_grad_vectorized([weight], lambda grad, _: 3 * grad)
    twin.grad *= 3
    optimizer = Job.optimizer(plain)
    engine.step()
    optimizer.step()
    torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), twin.detach())
    torch.testing.assert_close(utils.safe_get_full_optimizer_state(weight, "exp_avg"), optimizer.state[twin]["exp_avg"])

    values = torch.arange(twin.numel(), device=DEVICE).view_as(twin) / 100
    utils.safe_set_full_fp32_param(weight, values)
    utils.safe_set_full_optimizer_state(weight, 2 * values, "exp_avg_sq")
    torch.testing.assert_close(whole_weights(engine.module)["blocks.1.down.weight"], values.cpu())
    torch.testing.assert_close(utils.safe_get_full_optimizer_state(weight, "exp_avg_sq"), 2 * values)
    with pytest.raises(UsageError, match="'momentum'"):
        utils.safe_get_full_optimizer_state(weight, "momentum")
    if stage == 3:
        utils.safe_set_local_fp32_param(weight, -utils.safe_get_local_fp32_param(weight))
        torch.testing.assert_close(whole_weights(engine.module)["blocks.1.down.weight"], -values.cpu())


@pytest.mark.gpu
@every_stage
def test_safe_getters_and_setters_see_whole_tensors(stage):
    run_on_ranks(read_and_write_state, stage)


def count_gathered(zero_section):
    job, peak = replace(Job(), zero=zero_section), []
    engine = job.start(3)
    blocks = [unit.buckets[0].flat for unit in engine.runtime.units[1:]]
    for block in engine.blocks:
        block.up.register_forward_hook(
            lambda *_: peak.append(sum(flat.untyped_storage().nbytes() > 0 for flat in blocks))
        )
    train(engine, job)
    assert not any(flat.untyped_storage().nbytes() for flat in blocks)
    return max(peak)


@pytest.mark.parametrize(
    ("section", "most"),
    [
        ({"stage3_prefetch_bucket_size": 0}, 1),
        ({"stage3_prefetch_bucket_size": 1}, 2),
        ({"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 10**9, "stage3_max_live_parameters": 800}, 2),
        ({"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 10**9}, 3),
    ],
)
def test_the_budgets_bound_how_many_blocks_are_gathered(section, most):
    assert run_on_ranks(count_gathered, section) == [most, most]
