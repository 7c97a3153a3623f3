"""Checkpointed runs against plain ones."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend import checkpointing
from dsbackend.activation_checkpointing.options import options
from dsbackend.distributed import group as transport
from dsbackend.errors import UsageError
from tests.support.gpu_standin import checker
from tests.support.ranks import DEVICE, GPU, run_on_gpu, run_on_ranks, run_on_redirected_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

KINDS = ["checkpoint", "non_reentrant_checkpoint"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x, scale=1.0):
        with checkpointing.get_cuda_rng_tracker().fork():
            hidden = nn.functional.dropout(self.up(x).tanh(), 0.3)
        return x + nn.functional.dropout(self.down(hidden), 0.3) * scale


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks, self.kind = nn.Linear(5, 5), nn.ModuleList(Block() for _ in range(3)), kind
        self.inputs = []

    def forward(self, x):
        x = self.first(x).transpose(0, 1)
        scale = x.mean()
        for block in self.blocks:
            self.inputs.append(weakref.ref(x.untyped_storage()))
            x = getattr(checkpointing, self.kind)(block, x, scale=scale) if self.kind else block(x, scale=scale)
        return x.sum()


def tensor_parallel_unit():
    return SimpleNamespace(get_model_parallel_group=lambda: dist.group.WORLD)


@contextmanager
def configured(*args, **kwargs):
    try:
        checkpointing.configure(*args, **kwargs)
        yield
    finally:
        options.__init__()


def gradients_and_next_numbers(kind):
    model = Model(kind).to(DEVICE)
    checkpointing.model_parallel_cuda_manual_seed(3, tensor_rank=0)
    loss = model(torch.randn(3, 3, 5, device=DEVICE))
    num_kept = sum(storage() is not None for storage in model.inputs)
    loss.backward()
    with checkpointing.get_cuda_rng_tracker().fork():
        forked = torch.rand(2, device=DEVICE)
    return [*(param.grad for param in model.parameters()), forked, torch.rand(2, device=DEVICE)], num_kept


def compare_with_plain(kind, section):
    expected, _ = gradients_and_next_numbers(None)
    with configured(tensor_parallel_unit(), {"train_batch_size": 2, "activation_checkpointing": section}):
        checker.reset()
        got, num_kept = gradients_and_next_numbers(kind)
        downloaded = checker.counts["D2H bytes"]
    torch.testing.assert_close(got, expected)
    return num_kept, downloaded


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("partition", [False, True])
@pytest.mark.parametrize("on_host", [False, True])
def test_gradients_and_random_streams_equal_those_of_a_plain_run(kind, partition, on_host):
    section = {"partition_activations": partition, "cpu_checkpointing": on_host}
    for num_kept, downloaded in run_on_gpu(compare_with_plain, kind, section):
        if not on_host:
            assert num_kept == (0 if partition else 3)
        if GPU == "standin":  # Each block saves 45 floats and a scalar; halves are padded.
            assert downloaded == on_host * 3 * 4 * (24 if partition else 46)


def count_gathers(kind):
    zero = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}, "zero_optimization": zero}
    engine, *_ = dsbackend.initialize(model=Model(kind), config=config)
    checkpointing.model_parallel_cuda_manual_seed(3)
    operations, losses = [], []
    transport.listeners.append(lambda operation, *_: operations.append(operation))
    try:
        for _ in range(3):
            loss = engine(torch.randn(3, 3, 5, device=engine.device))
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    finally:
        transport.listeners.pop()
    return operations.count("all_gather"), losses


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_stage_3_gathers_a_recomputed_block_no_extra_time(kind):
    (plain_gathers, plain_losses), (gathers, losses) = (run_on_ranks(count_gathers, k)[0] for k in (None, kind))
    assert gathers == plain_gathers >= 3 * 2 * 3  # Steps x passes x blocks.
    assert losses == pytest.approx(plain_losses, rel=1e-5)


def draw_from_both_streams():
    import deepspeed

    world = dist.group.WORLD
    mpu = SimpleNamespace(
        get_model_parallel_group=lambda: world,
        get_model_parallel_rank=world.rank,
        get_model_parallel_world_size=world.size,
        get_data_parallel_rank=lambda: 0,
    )
    deepspeed.init_distributed("gloo")
    deepspeed.checkpointing.configure(mpu)
    deepspeed.runtime.activation_checkpointing.checkpointing.model_parallel_cuda_manual_seed(11)
    with deepspeed.checkpointing.get_cuda_rng_tracker().fork():
        forked = torch.rand(3).tolist()
    return forked, torch.rand(3).tolist()


def test_a_seed_gives_the_numbers_that_it_gives_in_deepspeed():
    first, second = run_on_redirected_ranks(draw_from_both_streams)
    assert first[0] != second[0] and first[1] == second[1]
    assert [first, second] == run_on_real_deepspeed(draw_from_both_streams)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_train_when_no_input_needs_a_gradient_and_results_are_unwrapped(kind):
    layer, run = nn.Linear(2, 1), getattr(checkpointing, kind)
    run(lambda x: [layer(x)], torch.ones(2)).backward()
    assert layer.weight.grad.tolist() == [[1, 1]]
    doubled, word = run(lambda x: [2 * x, "word"], x := torch.ones(1, requires_grad=True))
    doubled.backward()
    assert (x.grad.item(), word) == (2, "word")


def test_the_tracker_names_what_is_missing_or_taken():
    tracker = checkpointing.CudaRNGStatesTracker()
    with pytest.raises(UsageError, match="model_parallel_cuda_manual_seed"), tracker.fork():
        pass
    tracker.add("experts", 1)
    with pytest.raises(UsageError, match="seed 1"):
        tracker.add("other", 1)


def change_an_offloaded_input():
    with configured(None, checkpoint_in_cpu=True):
        x = torch.randn(4, device=DEVICE, requires_grad=True) * 2
        change = checkpointing.non_reentrant_checkpoint(torch.sin, x)
        torch.cuda.synchronize()  # Or the change would race with the download, which is why it is refused.
        x += change
        with pytest.raises(UsageError, match="changed in place"):
            x.sum().backward()


@pytest.mark.gpu
def test_an_offloaded_input_that_was_changed_in_place_is_refused():
    run_on_gpu(change_an_offloaded_input, world=1)
