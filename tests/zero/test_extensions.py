"""A new weight format or gradient reducer is one class and one entry in a list. These are examples of each."""

from unittest import mock

import pytest
import torch
from torch import nn

from dsbackend.zero import registry
from dsbackend.zero.reducers import GradientReducer, PendingReduction
from dsbackend.zero.weight_formats import PLAIN, WeightFormat
from tests.support.jobs import WIDTH, Job, TinyModel, assert_same_run, with_dsbackend, with_plain_torch
from tests.support.ranks import run_on_ranks


class FrozenCodes(WeightFormat):
    """Shards the integer codes of a quantized layer, in blocks of 64."""

    alignment = 64

    def accepts(self, param, config):
        return param.dtype == torch.int8

    def storage_dtype(self, param, model_dtype):
        return param.dtype


class SentAsDouble(WeightFormat):
    """Gathers in another dtype than it stores, as quantized collectives do."""

    def pre_all_gather(self, shard):
        return shard.double() * 2

    def post_all_gather(self, gathered, unsharded):
        unsharded.copy_(gathered / 2)


class AllToAll(GradientReducer):
    """Sends each rank its parts, and sums them there."""

    def accepts(self, bucket, config):
        return bucket.sharding.splits_state

    def start(self, bucket, unsharded, sharded, group, scale):
        parts = torch.empty_like(unsharded).view(group.size, -1)
        work = group.all_to_all(parts.view(-1), unsharded, "a test")
        return PendingReduction(work, unsharded, sharded, lambda: torch.mul(parts.sum(0), scale, out=sharded))


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(-3, 4, (WIDTH, WIDTH), dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        return x + x @ (self.codes / 30)


def with_a_quantized_block():
    model = TinyModel()
    model.blocks.insert(1, Quantized())
    return model


JOB = Job(model=with_a_quantized_block, accumulation=2)


def train_with(extension):
    formats = [extension] * isinstance(extension, WeightFormat) + [PLAIN]
    listed = [extension] * isinstance(extension, GradientReducer) + registry.GRADIENT_REDUCERS
    with (
        mock.patch.object(registry, "WEIGHT_FORMATS", formats),
        mock.patch.object(registry, "GRADIENT_REDUCERS", listed),
    ):
        engine = JOB.start(3)
        used = [bucket.format for bucket in engine.runtime.buckets] + [g._reducer for g in engine.runtime.gradients]
        assert extension in used
        if isinstance(extension, FrozenCodes):
            assert engine.module.blocks[1].codes.ds_tensor.numel() in (128, WIDTH * WIDTH - 128)
        return with_dsbackend(JOB, 3, strict=True)


@pytest.mark.parametrize("extension", [FrozenCodes(), SentAsDouble(), AllToAll()], ids=lambda one: type(one).__name__)
def test_training_with_an_extension_equals_plain_torch(extension):
    assert_same_run(run_on_ranks(train_with, extension)[0], with_plain_torch(JOB, 2))
