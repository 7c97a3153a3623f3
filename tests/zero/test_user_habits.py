"""Habits of training loops in which edits to weights, gradients and optimizer state meet."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import dsbackend
from dsbackend._torch_private import without_subclass_dispatch
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.helpers import norms
from dsbackend.zero import GatheredParameters
from tests.optim.scripts import FP16, HOST_AND_GPU, Engine, Plain, adam, compare
from tests.support.jobs import Job, cross_entropy
from tests.support.ranks import DEVICE, run_on_ranks


def train_with(run, habit, count=2):
    for _ in range(count):
        run.backward()
        habit()
        run.step()


def edit_after_every_micro_batch(run):
    params, block = list(run.model.parameters()), run.model.blocks[1]
    run.start(adam(params))

    def edit():
        block.up.weight.grad[3] = 0
        block.down.weight.grad = None
        clip_grad_norm_(params, 0.05)

    train_with(run, edit, count=6)


def clear_before_every_micro_batch(run):
    run.start(adam(run.model.parameters()))
    for _ in range(3):
        if isinstance(run, Engine):
            run.model.blocks.zero_grad()
        run.train(1)


def clip_after_every_micro_batch(run, how):
    params = list(run.model.parameters())
    run.start(adam(params))
    engine = getattr(run, "engine", None)
    for is_last in [False, False, True] * 2:
        if engine and how == "boundary":
            engine.set_gradient_accumulation_boundary(is_last)
        with engine.no_sync() if engine and how == "no_sync" and not is_last else nullcontext():
            run.backward()
            if dist.get_rank() == 0:
                clip_grad_norm_(params, math.inf)
            clip_grad_value_(iter(params), clip_value=0.01)
            clip_grad_norm_(params, 0.05)
        run.step()


@pytest.mark.parametrize("stage", range(4))
def test_a_clip_within_a_window_sees_the_sum_over_all_ranks(stage):
    for how in ("counted", "boundary", "no_sync"):
        run_on_ranks(compare, clip_after_every_micro_batch, stage, how, accumulation=3)


def clip_by_hand(run, reduces_first):
    params = list(run.model.parameters())
    run.start(adam(params))

    def clip():
        if reduces_first and isinstance(run, Engine):
            run.engine.allreduce_gradients()
            assert not run.returned.check_overflow()
        norm = sum(param.grad.data.norm() ** 2 for param in params).sqrt()
        for param in params:
            param.grad.data.mul_(0.05 / norm)

    train_with(run, clip, count=4)


def clip_with_deepspeeds_function(run):
    run.start(adam(run.model.parameters()))
    clip = norms.clip_grad_norm_ if isinstance(run, Engine) else clip_grad_norm_
    train_with(run, lambda: clip(run.model.parameters(), 0.05), count=4)


def mask_and_log_within_a_window(run):
    grad_of = lambda: run.model.head.weight.grad  # noqa: E731
    run.start(adam(run.model.parameters()))

    def edit():
        grad_of().mul_(0.5)
        if isinstance(run, Engine) and dist.get_rank() == 0 and not run.engine.is_gradient_accumulation_boundary():
            assert type(copy.deepcopy(grad_of())) is type(grad_of().abs()) is torch.Tensor
        grad_of()[3] = 0
        grad_of().data.mul_(torch.ones(19, 13, device=DEVICE).tril_())

    train_with(run, edit, count=4)


def accumulate_in_a_compiled_model():
    run = Engine(Job(extra={"managed_gradient_accumulation": False}), 1)
    run.start(adam(run.model.parameters()))
    run.engine.compile(backend="eager")
    for _ in range(3):
        run.backward()
    run.step()
    assert run.engine.was_step_applied()
    run.engine.destroy()


@pytest.mark.slow
def test_the_compiler_may_meet_a_ranks_own_sum():
    run_on_ranks(accumulate_in_a_compiled_model)


def clip_a_local_sum(stage):
    run = Engine(Job(accumulation=2), stage)
    with pytest.raises(UsageError, match="first call engine"):
        clip_by_hand(run, reduces_first=False)
    with pytest.raises(UsageError, match="`clamp_` would clip"):
        run.model.head.bias.grad.view(-1).clamp_(-0.01, 0.01)
    run.engine.destroy()


@pytest.mark.parametrize("stage", [0, 1])
def test_a_clip_by_hand_never_takes_one_ranks_sum_for_the_gradient(stage):
    run_on_ranks(clip_a_local_sum, stage)
    run_on_ranks(compare, clip_by_hand, stage, True, accumulation=2)
    for script in (clip_with_deepspeeds_function, mask_and_log_within_a_window):
        run_on_ranks(compare, script, stage, accumulation=2)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_sum_so_far_can_be_edited_within_a_window(stage):
    for script in (edit_after_every_micro_batch, clear_before_every_micro_batch):
        run_on_ranks(compare, script, stage, accumulation=3)


def freeze_and_unfreeze(run):
    up = run.model.blocks[1].up
    run.start(adam(run.model.parameters()))
    run.train()
    up.requires_grad_(False)

    def check_and_clip():
        assert up.weight.grad is None
        clip_grad_norm_(run.model.parameters(), 0.05)

    train_with(run, check_and_clip)
    train_with(run, lambda: up.requires_grad_(True))
    run.train()


@pytest.mark.parametrize("stage", range(4))
def test_a_parameter_has_a_gradient_if_it_was_not_frozen_in_backward(stage):
    run_on_ranks(compare, freeze_and_unfreeze, stage)


def use_tensors_like_the_parameters(run):
    params = list(run.model.parameters())
    run.start(adam(params))
    masks = [torch.ones_like(param).tril_() if param.dim() > 1 else torch.full_like(param, 0.5) for param in params]

    def edit():
        torch.manual_seed(0)
        for param, mask in zip(params, masks, strict=True):
            param.grad.mul_(mask).add_(torch.randn_like(param), alpha=0.01)
        params[0].grad = torch.zeros_like(params[0])

    train_with(run, edit)
    for param in params:
        run.given.state[param]["exp_avg"] = torch.zeros_like(param)
    run.train()


def make_state_for_a_partitioned_model():
    model = Job().start(3).module
    state = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5).state[model.head.weight]["sum"]
    with without_subclass_dispatch():
        assert state.untyped_storage().nbytes() == state.itemsize
    assert torch.equal(state, torch.full((19, 13), 0.5, device=DEVICE))
    with pytest.raises(UsageError, match="GatheredParameters"):
        torch.nn.init.xavier_uniform_(model.head.weight)


def test_a_tensor_like_a_partitioned_parameter_has_its_full_shape():
    run_on_ranks(compare, use_tensors_like_the_parameters, 3)
    run_on_ranks(make_state_for_a_partitioned_model)


def swap_in_other_weights(run):
    params = list(run.model.parameters())
    run.start(adam(params))
    with GatheredParameters(params, modifier_rank=0):
        backup = [param.data for param in params]
        for param in params:
            param.data = param.data / 2
    with GatheredParameters(params, modifier_rank=0):
        for param, values in zip(params, backup, strict=True):
            param.data = values
    run.train()


def test_a_backup_of_persistent_weights_keeps_its_values():
    run_on_ranks(compare, swap_in_other_weights, 3, zero={"stage3_param_persistence_threshold": 30})


def unscale_with_a_grad_scaler(run):
    run.start(adam(run.model.parameters()))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
    for step, factor in enumerate([1, math.inf, 1]):
        loss = scaler.scale(cross_entropy(run.model, step, 0) * factor)
        loss.backward() if type(run) is Plain else run.engine.backward(loss)
        scaler.step(run.given)
        scaler.update()
        run.given.zero_grad()
    assert scaler.get_scale() == 2


def test_a_grad_scaler_unscales_sharded_gradients():
    run_on_ranks(compare, unscale_with_a_grad_scaler, 2)


def freeze_between_backward_and_step(run):
    run.start(adam(run.model.parameters()))
    train_with(run, lambda: run.model.blocks[1].requires_grad_(False))


def test_a_gradient_counts_although_its_parameter_is_then_frozen():
    run_on_ranks(compare, freeze_between_backward_and_step, 2)


def prune_the_moments(run, options):
    run.start(adam(run.model.parameters(), **options))
    run.train()
    for param in run.model.parameters():
        moment = run.given.state[param]["exp_avg"]
        moment[2:5] = 0
        moment.index_fill_(0, torch.tensor([0, 12], device=DEVICE), 0.01)
        moment[moment.abs() > 0.02] = 0
        moment *= 2
        if param.dim() > 1:
            moment.mul_(torch.ones_like(param).tril_())
        run.given.state[param]["exp_avg"] = moment.max(-moment.abs() / 2) / (1 + torch.ones_like(param))
    run.train()


def on_disk(folder):
    return {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}


@pytest.mark.parametrize("stage", [1, 3])
def test_the_state_is_masked_and_indexed_in_the_full_shape(stage, tmp_path):
    run_on_ranks(compare, prune_the_moments, stage, {})
    run_on_ranks(compare, prune_the_moments, stage, {"amsgrad": True})  # No kernel has this.
    run_on_ranks(compare, prune_the_moments, stage, {}, zero=on_disk(tmp_path))


def walk_through_the_state(run):
    run.start(adam(run.model.parameters()))
    run.train()
    for entry in run.given.state.values():
        assert sorted(entry) == sorted(dict(entry)) == ["exp_avg", "exp_avg_sq", "step"] and len(entry) == 3
        for value in entry.values():
            value.mul_(2)
    run.train()
    run.given.state[run.model.head.bias].clear()
    for name in list(entry := run.given.state[run.model.head.weight]):
        del entry[name]
    run.train()


def test_state_on_disk_can_be_iterated_and_deleted(tmp_path):
    run_on_ranks(compare, walk_through_the_state, 2, zero=on_disk(tmp_path))


def use_one_range_for_all(options):
    run = Engine(Job(), 3)
    run.start(adam(run.model.parameters(), **options))
    run.train(1)
    for param in run.model.parameters():
        moment = run.given.state[param]["exp_avg"]
        for read in (torch.norm, lambda m: m.data.mean(), lambda m: m.float().abs().max(), lambda m: (m**2).sum()):
            with pytest.raises(UsageError, match="safe_get_full_optimizer_state"):
                read(moment)
    with pytest.raises(UsageError, match="safe_get_full_optimizer_state"):
        torch.zeros(7, 7, device=DEVICE).add_(moment)
    run.backward()
    with pytest.raises(UsageError, match=r"randn\(param.shape\).*randn_like"):
        param.grad.add_(torch.randn(param.shape, device=DEVICE))
    run.engine.destroy()


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}], ids=["kernel", "own step"])
def test_what_would_take_one_range_for_the_full_tensor_is_refused(options):
    run_on_ranks(use_one_range_for_all, options)


def replace_the_head(run, folder):
    run.start(adam(run.model.parameters()))
    run.train()
    old, group = run.model.head.bias, run.given.param_groups[0]
    group["params"] = [param for param in group["params"] if param is not old]
    run.model.head.bias = torch.nn.Parameter(torch.zeros(19, device=DEVICE))
    run.given.add_param_group({"params": [run.model.head.bias]})
    run.train()
    if isinstance(run, Engine):
        run.engine.save_checkpoint(folder)
        run.engine.load_checkpoint(folder)
    run.train()


@pytest.mark.parametrize("stage", [1, 3])
def test_a_checkpoint_follows_a_replaced_parameter(stage, tmp_path):
    run_on_ranks(compare, replace_the_head, stage, tmp_path / "checkpoint")


def step_a_second_optimizer(run):
    bias = run.model.head.bias
    second = torch.optim.SGD([bias], lr=0.5)
    run.start(adam([param for param in run.model.parameters() if param is not bias]))
    train_with(run, lambda: (second.step(), second.zero_grad()), count=3)


@pytest.mark.parametrize(("stage", "accumulation"), [(0, 1), (0, 3), (1, 3), (2, 3)])
def test_a_second_optimizer_may_step_after_every_backward(stage, accumulation):
    run_on_ranks(compare, step_a_second_optimizer, stage, accumulation=accumulation)


def step_too_late():
    run = Engine(Job(), 0)
    with pytest.raises(UsageError, match=r"This SGD has no gradients.*Step it before the engine"):
        second = torch.optim.SGD([run.model.head.bias], lr=0.5)
        run.start(adam(run.model.blocks.parameters()))
        run.train(1)
        second.step()
    run.engine.destroy()


def test_a_second_optimizer_whose_gradients_stage_0_has_cleared_says_so():
    run_on_ranks(step_too_late)


def step_a_second_optimizer_after_the_engine(run):
    others = [run.model.head.bias, run.model.blocks[1].up.bias]
    second = torch.optim.SGD(others, lr=0.5)
    run.start(adam([param for param in run.model.parameters() if all(param is not other for other in others)]))
    for _ in range(3):
        for _ in range(run.job.accumulation):
            run.backward()
            if dist.get_rank() == 0 and run.stage < 3:
                torch.autograd.grad(others[0].sum(), others[0])
            if isinstance(run, Engine):
                run.step()
        if not isinstance(run, Engine):
            run.given.step()
            run.given.zero_grad()
        # This backward reaches no parameter of the engine's optimizer.
        ranks = [dist.get_rank()] if isinstance(run, Engine) else range(dist.get_world_size())
        (others[0].square().sum() * sum(ranks) / len(ranks)).backward()
        second.step()
        second.zero_grad()


SMALL_STAY_WHOLE = {"stage3_param_persistence_threshold": 30}


@pytest.mark.parametrize(
    ("stage", "options"), [(0, FP16), (1, {}), (2, {}), (2, FP16), (3, {"zero": SMALL_STAY_WHOLE})], ids=str
)
def test_a_second_optimizer_gets_the_mean_gradient(stage, options):
    run_on_ranks(compare, step_a_second_optimizer_after_the_engine, stage, accumulation=2, **options)


def add_a_layer_with_its_own_optimizer(run):
    run.start(adam(run.model.parameters(), weight_decay=0))
    torch.manual_seed(3)
    block = run.model.blocks[1]
    block.norm = torch.nn.Sequential(block.norm, torch.nn.Linear(13, 13).to(DEVICE))
    second = torch.optim.SGD(block.norm[1].parameters(), lr=0.5)
    train_with(run, lambda: (second.step(), second.zero_grad()))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_layer_that_is_added_later_may_have_a_second_optimizer(stage):
    run_on_ranks(compare, add_a_layer_with_its_own_optimizer, stage)


def give_a_part_its_own_engine(run):
    part = run.model.blocks[1].up
    second = torch.optim.SGD(part.parameters(), lr=0.5)
    run.start(adam([param for name, param in run.model.named_parameters() if not name.startswith("blocks.1.up")]))
    if isinstance(run, Engine):
        second = dsbackend.initialize(model=part, optimizer=second, config=run.job.config(run.stage))[0]
    train_with(run, second.step)


def test_a_part_of_the_model_may_have_an_engine_of_its_own():
    run_on_ranks(compare, give_a_part_its_own_engine, 2)


def average_by_hand(run):
    def average():
        for param in run.model.parameters() if isinstance(run, Engine) else ():
            dist.all_reduce(param.grad)
            param.grad /= dist.get_world_size()
            dist.all_reduce(param.grad.data, op=dist.ReduceOp.MAX)

    run.start(adam(run.model.parameters()))
    train_with(run, average)


@pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "has_torch_function"), reason="This torch's collectives pass a subclass by."
)
def test_a_loop_may_average_the_gradients_itself():
    run_on_ranks(compare, average_by_hand, 2)


def step_a_partitioned_parameter():
    run = Engine(Job(), 3)
    with pytest.raises(UsageError, match=r"This SGD cannot train.*stage 3.*group of its own"):
        step_a_second_optimizer(run)
    run.engine.destroy()


def test_a_second_optimizer_refuses_a_partitioned_parameter():
    run_on_ranks(step_a_partitioned_parameter)


def resize_through_data():
    run = Engine(Job(), 1)
    run.start(adam(run.model.parameters()))
    run.model.head.bias.data = torch.zeros(1, device=DEVICE)
    with pytest.raises(UsageError, match=r"changed its shape from \[19\] to \[1\]"):
        run.train()
    run.engine.destroy()


def test_a_weight_that_is_resized_through_data_is_refused():
    run_on_ranks(resize_through_data)


def tie_and_untie(run, folder):
    first, second, third = (block.up.bias for block in run.model.blocks)
    run.start(adam(run.model.parameters(), weight_decay=0))  # In one process it would act on the other's update too.
    run.train(1)
    second.data = first.data
    if isinstance(run, Engine):
        run.engine.save_checkpoint(folder)
    run.train()
    third.data = second.data
    run.train()
    assert first.data_ptr() == second.data_ptr() == third.data_ptr()
    for param in (second, third):
        param.data = param.data.clone()
    run.train()


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_weights_are_tied_and_untied_through_data(stage, tmp_path):
    run_on_ranks(compare, tie_and_untie, stage, tmp_path, zero=SMALL_STAY_WHOLE)


def empty_the_cache_everywhere(run, folder):
    bias = run.model.head.bias
    run.start(adam(run.model.parameters()))

    def empty():
        if isinstance(run, Engine):
            run.engine.runtime.evict_persistent()
            assert not sum(param.numel() for param in run.model.parameters() if param.ds_persist)

    for use in (lambda: bias.data.mul_(0.5), lambda: copy.deepcopy(bias), lambda: None):
        empty()
        use()
        run.train(1)
    empty()
    with GatheredParameters(bias, modifier_rank=0):
        bias.data.add_(1)
    empty()
    if isinstance(run, Engine):
        run.engine.save_checkpoint(folder)
        empty()
        run.engine.load_checkpoint(folder)
    loss = cross_entropy(run.model, 9, 0)
    empty()
    loss.backward()
    run.step()
    empty()


@pytest.mark.parametrize("run_on", HOST_AND_GPU)
def test_evicted_parameters_come_back_when_they_are_used(run_on, tmp_path):
    run_on(compare, empty_the_cache_everywhere, 3, tmp_path, zero=SMALL_STAY_WHOLE)


def tie_partitioned_weights():
    first, second, _ = (block.up.weight for block in Job().start(3).blocks)
    with pytest.raises(UnsupportedError, match="Tie them before"), GatheredParameters([first, second]):
        second.data = first.data


def test_partitioned_weights_cannot_be_tied_through_data():
    run_on_ranks(tie_partitioned_weights)
