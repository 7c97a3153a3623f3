"""Stage 3 frees what it holds twice, and what only autograd has views of."""

import gc
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from dsbackend._torch_private import CAN_SWAP_STORAGE_MEMORY, saved_tensors_of
from tests.support.jobs import (
    Block,
    Job,
    TinyModel,
    cross_entropy,
    whole_weights,
)
from tests.support.ranks import run_on_ranks, run_on_standin

CACHED = Job(zero={"stage3_max_reuse_distance": 10**6})


def shards_within_gathered_weights(engine):
    gathered = [bucket for unit in engine.runtime.units if unit.is_resident for bucket in unit.buckets]
    return [bucket.weights.tensor.data_ptr() == bucket.flat[bucket.weight_range].data_ptr() for bucket in gathered]


def aliased_after_each_call(keeps_a_view):
    engine = CACHED.start(3)
    kept = engine.blocks[1].up.weight.ds_tensor.data if keeps_a_view else None
    loss = cross_entropy(engine, 0, 0)
    found = [shards_within_gathered_weights(engine)]
    engine.backward(loss)
    engine.step()
    del kept
    return [*found, any(shards_within_gathered_weights(engine))]


@pytest.mark.parametrize("keeps_a_view", [False, True])
def test_a_cached_unit_holds_its_shard_once(keeps_a_view):
    want = [CAN_SWAP_STORAGE_MEMORY and not (keeps_a_view and unit == 2) for unit in range(4)]
    assert run_on_standin(aliased_after_each_call, keeps_a_view) == [[want, False]] * 2


class Decaying(Block):
    def forward(self, x):
        self.down.bias.data.mul_(0.5)
        return super().forward(x)


class Writing(TinyModel):
    def __init__(self):
        super().__init__()
        self.blocks[1] = Decaying()


def use_the_shards_after_a_forward(job, folder):
    """Returns all that it has read of the weights."""
    engine, seen, shards = job.start(3), [], []

    def read_in_backward(_module, _inputs, output):
        if output.requires_grad:
            shards.append(engine.head.weight.ds_tensor)
            output.register_hook(lambda _: seen.append(shards[-1].clone()))

    engine.blocks[0].register_forward_hook(read_in_backward)
    for step in range(2):
        for slot in range(job.accumulation):
            engine.backward(cross_entropy(engine, step, 2 * slot + dist.get_rank()))
            engine.step()
            seen.append(shards.pop().clone())
    with torch.no_grad():
        cross_entropy(engine, 0, 0)
        engine.save_checkpoint(folder)
        cross_entropy(engine, 0, 0)
        engine.blocks[2].up.weight.ds_tensor.mul_(2)
        seen.append(cross_entropy(engine, 0, 0))
        engine.offload_states()
        engine.reload_states()
        seen += whole_weights(engine.module).values()
        cross_entropy(engine, 0, 0)
    engine.load_checkpoint(folder)
    return [each.cpu() for each in (*seen, *whole_weights(engine.module).values())]


def test_the_shards_behave_as_without_a_cache(tmp_path):
    jobs = [replace(job, model=Writing, accumulation=2, extra={"bf16": {"enabled": True}}) for job in (CACHED, Job())]
    got, want = (run_on_standin(use_the_shards_after_a_forward, job, tmp_path / str(id(job))) for job in jobs)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class Product(torch.autograd.Function):
    """It keeps its weight as bitsandbytes does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.tensors = (x.detach(), weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.tensors
        return grad @ weight.t(), x.t() @ grad


class Transposing(Block):
    def __init__(self, product, keeps):
        super().__init__()
        self.product, self.keeps = product, keeps

    def forward(self, x):
        view = self.up.weight.t()
        self.kept = view if self.keeps else None
        return x + self.down(self.product(x, view).tanh())


def scans_and_new_buffers(is_custom, keeps):
    def model():
        made = TinyModel()
        made.blocks = torch.nn.ModuleList(
            Transposing(Product.apply if is_custom else torch.mm, keeps) for _ in range(2)
        )
        return made

    engine, scans, get_objects = Job(model=model).start(3), [], gc.get_objects
    flats = [bucket.flat for bucket in engine.runtime.buckets]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "get_objects", lambda: scans.append(1) or get_objects())
        engine.backward(cross_entropy(engine, 0, 0))
    return bool(scans), sum(flat is not bucket.flat for flat, bucket in zip(flats, engine.runtime.buckets, strict=True))


@pytest.mark.parametrize("is_custom", [False, True])
def test_the_collector_is_asked_only_about_views_that_the_graph_does_not_explain(is_custom):
    shows_saved = bool(saved_tensors_of(torch.ones(1, requires_grad=True).exp().grad_fn))
    assert run_on_ranks(scans_and_new_buffers, is_custom, False)[0] == (not shows_saved, 0)
    assert run_on_ranks(scans_and_new_buffers, is_custom, True)[0] == (True, 2)
