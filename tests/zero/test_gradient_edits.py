"""What a training loop does to `param.grad` has plain PyTorch's result, or is an error."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import dsbackend
from dsbackend import parallel, utils
from dsbackend.distributed import group
from dsbackend.errors import CommunicationError, UsageError
from tests.support import parallel_jobs
from tests.support.jobs import Job, TinyModel, cross_entropy, sgd, slots_of_this_rank, whole_weights
from tests.support.ranks import DEVICE, run_on_gpu, run_on_ranks

ROWS = [0, 7, 20]
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 10}}


def pattern(shape):
    return (torch.arange(math.prod(shape), device=DEVICE) % 3 > 0).view(shape)


def clip(model):
    return [clip_grad_norm_(model.parameters(), 0.1)]


def clip_parts(model):
    return [
        clip_grad_norm_(model.blocks[0].parameters(), 0.01, math.inf, foreach=False),
        clip_grad_norm_(model.blocks[1].up.weight, 0.01, foreach=True, error_if_nonfinite=True),
        clip_grad_norm_(model.parameters(), 0.2, foreach=False),
    ]


def clip_values(model):
    clip_grad_value_(model.blocks[0].parameters(), 0.003)
    clip_grad_value_(model.blocks[1].parameters(), 0.003, foreach=False)
    return clip(model)


def mask(model):
    first, second, third = (block.up.weight.grad for block in model.blocks)
    first.mul_(pattern(first.shape))
    first[ROWS] = 0
    first[:, 3].zero_()
    first.view(-1)[100:200] *= 2
    second.data[ROWS] *= 0.5
    second.data.masked_fill_(pattern(second.shape), 0.01)
    second.data = second.data * 3 + 0.001
    third[5:9] = third[5:9] / 4
    third[9:].copy_(1 - 1 / (1 + third[9:].abs()))
    third.add_(torch.ones_like(third), alpha=0.01)
    third[third.abs() > 0.5] = 0
    torch.nan_to_num(third, out=third)
    model.head.bias.grad /= 2
    model.head.bias.grad.data *= 3
    nn.functional.relu(model.blocks[2].down.weight.grad, inplace=True)
    model.to(DEVICE)
    model.embedding.weight.grad.zero_()
    return clip(model)


def replace(model):
    first, second, third = (block.up for block in model.blocks)
    first.weight.grad = None
    second.weight.grad = second.weight.grad * pattern(second.weight.grad.shape)
    third.bias.grad = torch.where(pattern([21]), third.bias.grad.clone(), 0.02)
    third.weight.grad = pattern(third.weight.grad.shape).to(third.weight.dtype) / 64
    model.blocks[0].norm.zero_grad(set_to_none=False)
    model.blocks[1].norm.zero_grad()
    return []


def zeros(model):
    model.zero_grad(set_to_none=False)
    return []


def read(model):
    grads = [param.grad for param in model.parameters()]
    assert all(grad.isfinite().all() and not torch.isnan(grad).any() and not grad.isinf().any() for grad in grads)
    reads = (torch.norm, lambda g: g.data.float().norm(2), lambda g: g.abs().max(), lambda g: (g**2).sum())
    return [how(grad).float() for grad in grads for how in reads]


HABITS = (clip, clip_parts, clip_values, mask, replace, zeros, read)


def plain_backward(model, step, accumulation=1):
    slots = range(accumulation * dist.get_world_size())
    (sum(cross_entropy(model, step, slot) for slot in slots) / len(slots)).backward()


def with_twin(job, stage):
    twin = TinyModel().to(DEVICE)
    return job.start(stage), twin, job.optimizer(twin)


def assert_same_weights(engine, twin, atol=2e-6):
    wanted = {name: value.cpu() for name, value in twin.state_dict().items()}
    torch.testing.assert_close(whole_weights(engine.module), wanted, rtol=1e-4, atol=atol)


def one_habit_each_step(job, stage, habits=HABITS):
    engine, twin, optimizer = with_twin(job, stage)
    close = {"rtol": 0.02, "atol": 1e-4} if job.extra == FP16 else {"rtol": 1e-4, "atol": 1e-6}
    for step, habit in enumerate(habits):
        for slot in slots_of_this_rank(job.accumulation):
            engine.module.zero_grad()
            engine.backward(cross_entropy(engine, step, slot))
            if engine.is_gradient_accumulation_boundary():
                found = habit(engine.module)
            engine.step()
        plain_backward(twin, step, job.accumulation)
        torch.testing.assert_close(found, habit(twin), **close)
        norm = torch.nn.utils.get_total_norm([param.grad for param in twin.parameters() if param.grad is not None])
        torch.testing.assert_close(float(engine.get_global_grad_norm()), float(norm), **close)
        optimizer.step()
        optimizer.zero_grad()
        assert_same_weights(engine, twin, atol=3e-3 if job.extra == FP16 else 2e-6)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("options", [{}, {"accumulation": 2}, {"extra": FP16}], ids=["fp32", "accumulation", "fp16"])
def test_edits_and_reads_match_plain_torch(stage, options):
    run_on_ranks(one_habit_each_step, Job(optimizer=sgd, **options), stage)


@pytest.mark.parametrize("stage", [1, 3])
def test_edits_reach_gradients_on_disk(stage, tmp_path):
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    run_on_ranks(one_habit_each_step, Job(optimizer=sgd, zero=offload), stage)


def test_edits_with_hpz():
    run_on_ranks(one_habit_each_step, Job(optimizer=sgd, zero={"zero_hpz_partition_size": 2}), 3, world=4)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=0.01, weight_decay=0.1)


def test_edits_reach_an_optimizer_without_a_kernel():
    run_on_ranks(one_habit_each_step, Job(optimizer=rmsprop), 2)


@pytest.mark.gpu
def test_edits_on_a_gpu_with_half_of_the_gradients_on_the_host():
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": True, "ratio": 0.5}}
    run_on_gpu(one_habit_each_step, Job(optimizer=sgd, zero=offload), 3, [mask, replace])


def clip_by_hand(job):
    engine = parallel_jobs.make_engine(job)
    engine.optimizer.clip_grad, norms = 0.0, []
    for step in range(job.steps):
        for micro in range(parallel_jobs.ACCUMULATION):
            engine.backward(parallel_jobs.own_loss(engine, *parallel_jobs.batch(step, micro, engine.mesh["dp"].rank)))
            if engine.is_gradient_accumulation_boundary():
                clip_grad_value_(engine.parameters(), 1e3)  # It changes nothing, but the norms are measured again.
                norms.append(clip_grad_norm_(engine.parameters(), parallel_jobs.CLIP).item())
            engine.step()
    parallel.use_mpu(None)
    return norms, parallel_jobs.full_state_dict(engine.module, engine.mesh)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("split", [{"automatic": 2}, {"tensor": 2, "splits_norms": True}, {"experts": 2}], ids=str)
def test_clipping_sees_the_gradients_of_all_model_parallel_ranks(split, stage):
    job = parallel_jobs.Job(stage, **split)
    wanted = parallel_jobs.expected(job, job.replicas(4))
    norms, weights = run_on_ranks(clip_by_hand, job, world=4)[0]
    torch.testing.assert_close((norms, weights), (wanted.norms, dict(wanted.weights)), rtol=1e-4, atol=1e-5)


def other_work_before_the_step(stage, folder):
    engine, twin, optimizer = with_twin(Job(optimizer=sgd), stage)
    engine.backward(cross_entropy(engine, 0, dist.get_rank()))
    plain_backward(twin, 0)
    for model in (engine.module, twin):
        model.head.bias.grad = None
    engine.save_checkpoint(folder)
    torch.compiler.reset()
    engine.module.blocks[0].compile(backend="aot_eager", fullgraph=True)
    cross_entropy(engine, 1, 0)
    torch.testing.assert_close(clip(engine.module), clip(twin))
    engine.step()
    optimizer.step()
    assert_same_weights(engine, twin)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_save_or_a_compilation_may_come_between_backward_and_step(stage, tmp_path):
    run_on_ranks(other_work_before_the_step, stage, tmp_path)


def discard_keep_and_assign(stage):
    engine, twin, optimizer = with_twin(Job(optimizer=sgd), stage)
    rank, model = dist.get_rank(), engine.module

    def loop(model, backward, step):
        for number, clear in enumerate([model.zero_grad, lambda: nn.Module.zero_grad(model)]):
            backward(9)
            clear()
            backward(number)
            step()
        step()  # With no gradients.
        backward(2)
        kept = [param.grad for param in model.parameters()]
        step()
        backward(3)
        for param, earlier in zip(model.parameters(), kept, strict=True):
            param.grad -= earlier / 2
        backward(4)
        step()
        backward(5)
        model.zero_grad()
        step()

    # The forward bypasses the engine, which therefore notices the backward late.
    loop(model, lambda step: cross_entropy(model, step, rank).backward(), engine.step)
    loop(twin, lambda step: plain_backward(twin, step), lambda: (optimizer.step(), optimizer.zero_grad()))
    assert not engine.was_step_applied()
    assert_same_weights(engine, twin)

    model.head.bias.grad = torch.full([19], float(rank), device=DEVICE)
    twin.head.bias.grad = torch.full([19], 0.5, device=DEVICE)
    engine.step()
    optimizer.step()
    assert_same_weights(engine, twin)


@pytest.mark.parametrize("stage", range(4))
def test_gradients_can_be_discarded_kept_and_assigned(stage):
    run_on_ranks(discard_keep_and_assign, stage)


def autograd_grad_between(stage):
    job = Job(optimizer=sgd, accumulation=2)
    engine, twin, optimizer = with_twin(job, stage)
    for slot in slots_of_this_rank(2):
        engine.backward(cross_entropy(engine, 0, slot))
        torch.autograd.grad(cross_entropy(engine, 5, slot), engine.module.blocks[1].up.weight)
        if engine.is_gradient_accumulation_boundary():
            clip(engine.module)
        engine.step()
    plain_backward(twin, 0, 2)
    clip(twin)
    optimizer.step()
    assert_same_weights(engine, twin)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_autograd_grad_is_no_backward(stage):
    run_on_ranks(autograd_grad_between, stage)


def two_engines(stage):
    def make():
        torch.manual_seed(0)
        return [nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)).to(DEVICE) for _ in range(2)]

    def losses(generator, critic, step, slot):
        x = torch.randn(3, 5, generator=torch.Generator().manual_seed(2 * step + slot)).to(DEVICE)
        yield critic(generator(x).detach()).square().mean() - critic(x).mean()
        yield -critic(generator(x)).mean()

    models, twins = make(), make()
    engines = [dsbackend.initialize(model=one, optimizer=sgd(one), config=Job().config(stage))[0] for one in models]
    optimizers = [sgd(twin) for twin in twins]
    for step in range(3):
        for engine, loss in zip(engines[::-1], losses(*engines, step, dist.get_rank()), strict=True):
            engine.module.zero_grad()
            engine.backward(loss)
            clip(engine.module)
            engine.step()
        for twin, optimizer, *both in zip(
            twins[::-1], optimizers[::-1], *(losses(*twins, step, s) for s in (0, 1)), strict=True
        ):
            twin.zero_grad()
            (sum(both) / 2).backward()
            clip(twin)
            optimizer.step()
    for engine, twin in zip(engines, twins, strict=True):
        assert_same_weights(engine, twin)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_gan_clears_and_clips_each_engine(stage):
    run_on_ranks(two_engines, stage)


def reads_on_one_rank():
    engine, transfers = Job().start(2), []
    group.listeners.append(lambda operation, *_: transfers.append(operation))
    try:
        loss = cross_entropy(engine, 0, dist.get_rank())
        engine.backward(loss)
        transfers.clear()
        grad = engine.module.blocks[0].up.weight.grad
        if dist.get_rank() == 0:
            read(engine.module)
            assert "size=(21, 13)" in f"{grad}"
            for use in (torch.sum, torch.t, lambda g: g.norm(1), lambda g: g.norm(dim=0), lambda g: g[0, 0].item()):
                with pytest.raises(UsageError, match="safe_get_full_grad"):
                    use(grad)
            with pytest.raises(UsageError, match="safe_get_full_grad"):
                grad[0] = grad[1]
        assert not transfers
        engine.step()
        assert "all_reduce" not in transfers  # Backward has taken the norm.
    finally:
        group.listeners.pop()

    engine.backward(cross_entropy(engine, 1, 0))
    bias = engine.module.head.bias
    utils.safe_set_full_grad(bias, torch.tensor([1.0] * 18 + [math.inf], device=DEVICE))
    assert bias.grad.isinf().any() and not bias.grad.isnan().any() and (~bias.grad.isfinite()).any()
    bias.grad.nan_to_num_(posinf=-3)
    assert bias.grad.abs().max() == 3
    with pytest.raises(CommunicationError, match="diverged"):
        engine.step() if dist.get_rank() else bias.grad.clamp_(max=0)


def test_reads_need_no_other_rank_and_edits_need_all():
    run_on_ranks(reads_on_one_rank)


def zero_grad_after_counted_micro_batches(stage):
    engine, twin, _ = with_twin(Job(optimizer=sgd, accumulation=3), stage)

    def backward():
        engine.backward(cross_entropy(engine, 0, dist.get_rank()))

    for ends_with_step in (True, False):
        for _ in range(2):
            backward()
            if engine.micro_steps % 3:
                with pytest.raises(UsageError, match="cannot discard the last backward alone"):
                    engine.module.zero_grad()
            engine.step()
        backward()
        engine.zero_grad()
        if ends_with_step:
            engine.step()
    with pytest.raises(UsageError, match="zero_grad has emptied"):
        backward()
    assert_same_weights(engine, twin)


@pytest.mark.parametrize("stage", [1, 3])
def test_zero_grad_never_loses_counted_micro_batches_in_silence(stage):
    run_on_ranks(zero_grad_after_counted_micro_batches, stage)


def model_outlives_engine():
    engine = Job().start(2)
    model = engine.module
    engine.backward(cross_entropy(engine, 0, 0))
    assert b"zero_grad" in (saved := pickle.dumps(model)) and b"ZeroGrad" not in saved
    copied = copy.deepcopy(model)
    del engine
    for one in (model, copied):
        cross_entropy(one, 0, 0).backward()
        assert type(one.head.bias.grad) is torch.Tensor
        one.zero_grad()
        assert one.head.bias.grad is None


def test_a_model_and_its_copies_work_without_the_engine():
    run_on_ranks(model_outlives_engine)
