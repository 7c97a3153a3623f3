"""`dsbackend.recompute` changes what a step keeps and how much it computes, and no result."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.recomputation import count
from dsbackend.config import load_config
from dsbackend.errors import ConfigError, UsageError
from dsbackend.patching.blocks import repeated_blocks
from tests.blocks.jobs import (
    FP8,
    build,
    gradients,
    logged_warnings,
    loss_of,
    start,
    tokens,
    train,
    train_plain,
    transformed,
)
from tests.support.ranks import DEVICE, run_on_gpu, run_on_ranks, run_on_standin

slow = pytest.mark.slow
modes = pytest.mark.parametrize("mode", ["selective", "full"])
# Selective recomputation goes through all the code of the other.
mainly_selective = pytest.mark.parametrize("mode", ["selective", pytest.param("full", marks=slow)])


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


@mainly_selective
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param("llama", {}, marks=slow),
        ("llama", {"lora": True, "attention_dropout": 0.3}),
        ("gpt2", {}),
        pytest.param("gemma2", {}, marks=slow),
        ("mixtral", {"output_router_logits": True}),
    ],
)
def test_gradients_are_unchanged(family, changes, mode):
    model = transformed(build(family, **changes), recompute=mode, recompute_offload=True)
    calls = count_calls(next(repeated_blocks(model)[0].children()))

    assert_equal(gradients(model), gradients(build(family, use_cache=False, **changes)))
    assert len(calls) == 2


@mainly_selective
@pytest.mark.parametrize(("sections", "options"), [(FP8, {}), (None, {"fused_kernels": True})], ids=["fp8", "fused"])
def test_the_gradients_of_other_transforms_are_unchanged(sections, options, mode):
    model = transformed(build(), sections, recompute=mode, **options)
    assert_equal(gradients(model), gradients(transformed(build(), sections, **options)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("key_heads", "inner"), [(1, 112), pytest.param(4, 86, marks=slow)], ids=["llama 3", "llama 2"]
)
def test_selective_keeps_at_most_half_for_at_most_half_of_the_extra_operations(key_heads, inner, fused):
    def counted(mode):
        model = build(num_key_value_heads=key_heads, intermediate_size=inner).bfloat16()
        return count(transformed(model, recompute=mode, fused_kernels=fused), tokens(32))

    none, selective, full = map(counted, ("none", "selective", "full"))
    assert full.kept_bytes < selective.kept_bytes <= none.kept_bytes / 2
    assert 0 < selective.operations - none.operations <= (full.operations - none.operations) / 2


@pytest.mark.parametrize(("share", "wanted"), [(0, [1, 1, 1]), (0.1, [2, 1, 1]), (2 / 3, [2, 2, 1])])
def test_a_share_recomputes_the_first_blocks(share, wanted):
    model = transformed(build(), recompute="full", recompute_share=share)
    calls = [count_calls(block.mlp) for block in model.model.layers]
    gradients(model)
    assert list(map(len, calls)) == wanted


@mainly_selective
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
def test_with_transformers_checkpointing_each_block_still_runs_twice(when, is_reentrant, mode):
    model = build(attention_dropout=0.3)
    if when == "after":
        transformed(model, recompute=mode, recompute_share=0.5)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    if when == "before":
        transformed(model, recompute=mode, recompute_share=0.5)
    calls = [count_calls(block.mlp) for block in model.model.layers]

    assert_equal(gradients(model), gradients(build(attention_dropout=0.3)))
    assert list(map(len, calls)) == [2, 2, 2]


@mainly_selective
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_within_a_checkpoint_of_the_users_own(is_reentrant, mode):
    def run(model):
        def loss_from(embedded):
            return model(inputs_embeds=embedded, labels=tokens(), use_cache=False).loss

        return checkpoint(loss_from, model.transformer.wte(tokens()), use_reentrant=is_reentrant)

    assert_equal(gradients(transformed(build("gpt2"), recompute=mode), run), gradients(build("gpt2"), run))


@mainly_selective
def test_a_cache_that_is_asked_for_is_filled_once_and_carries_gradients(mode):
    def in_two_parts(model):
        kv_cache = model(tokens(5), use_cache=True).past_key_values
        loss = model(tokens(6), past_key_values=kv_cache).logits.square().mean()
        caches.append(kv_cache)
        return loss

    model, caches = transformed(build("gemma2"), recompute=mode), []
    calls = count_calls(model.model.layers[0].mlp)

    assert_equal(gradients(model, in_two_parts), gradients(build("gemma2"), in_two_parts))
    assert len(calls) == 4
    assert caches[0].get_seq_length() == 11


@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_that_start_again_mean_what_they_do_in_the_plain_model(use_cache):
    def run(model):
        return loss_of(model, tokens(8), position_ids=torch.arange(4).repeat(2, 2))

    model = transformed(build(use_cache=use_cache), recompute="full")
    assert_equal(gradients(model, run), gradients(build(use_cache=use_cache), run))


def test_a_cache_that_was_not_asked_for_keeps_nothing_and_is_refused_later():
    model = transformed(build(), recompute="full", recompute_share=0.5)
    kv_cache = model(tokens()).past_key_values
    assert [kv_cache.get_seq_length(layer) for layer in range(3)] == [0, 0, 0]
    with pytest.raises(UsageError, match="Pass use_cache=True"):
        model(tokens(), past_key_values=kv_cache)


def test_a_cache_that_is_overwritten_is_not_recomputed_from():
    from transformers import StaticCache

    model = transformed(build(), recompute="full")
    with logged_warnings() as warnings:
        got = gradients(model, lambda model: loss_of(model, tokens(), past_key_values=StaticCache(model.config, 11)))
    torch.testing.assert_close(got, gradients(build()))
    assert "StaticCache keep their activations" in warnings[0]


def test_generation_keeps_its_cache():
    model = transformed(build(), recompute="selective", compile=True)
    with torch.no_grad():
        assert model(tokens()).past_key_values.get_seq_length() == 11
    assert_equal(*(each.generate(tokens(), max_new_tokens=3) for each in (model, build())))


@torch.library.custom_op("tests::attention_with_dropout", mutates_args=())
def attention_with_dropout(x: torch.Tensor) -> torch.Tensor:
    """Like a GPU's attention, it draws its mask within one operator."""
    return torch.rand_like(x)


class Awkward(nn.Module):
    """It writes to a product's output, draws after attention's dropout, and updates buffers that it reads."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8, bias=False)
        self.norm = nn.BatchNorm1d(3)
        self.last = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))

    def forward(self, x):
        hidden = self.first(x).mul_(3).tanh() * attention_with_dropout(x.detach())
        return x + self.last(self.norm(nn.functional.dropout(hidden, 0.5))).sin()


def awkward_model():
    torch.manual_seed(0)
    return nn.Sequential(Awkward(), Awkward())


def twice_through_one_graph(model):
    loss = model(torch.randn(4, 3, 8)).square().mean()
    loss.backward(retain_graph=True)
    return loss


@modes
def test_writes_random_draws_and_statistics_are_those_of_a_plain_run(mode):
    model, plain = transformed(awkward_model(), recompute=mode), awkward_model()
    assert_equal(gradients(model, twice_through_one_graph), gradients(plain, twice_through_one_graph))
    assert_equal(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_recomputes_its_own_blocks(duplicate):
    model = duplicate(transformed(build(), FP8, recompute="selective", recompute_offload=True))
    assert_equal(gradients(model), gradients(transformed(build(), FP8)))


def test_keys_that_would_do_nothing_are_refused():
    with pytest.raises(ConfigError, match=r"dsbackend.recompute is .* no repeated blocks"):
        transformed(nn.Linear(2, 2), recompute="full")
    for options in ({"recompute_offload": True}, {"recompute_share": 0.5}):
        with pytest.raises(ConfigError, match=r"needs dsbackend\.recompute"):
            load_config({"train_batch_size": 1, "dsbackend": options})


def train_recomputed(stage, mode, lora=False, sections=None):
    engine = start(build(lora=lora), stage, sections, recompute=mode, recompute_offload=True)
    return train(engine, [9] * 3), train_plain(build(lora=lora), [9] * 3)


@pytest.mark.parametrize(
    ("stage", "mode", "lora", "degree"),
    [
        pytest.param(0, "full", True, 1, marks=slow),
        pytest.param(1, "selective", False, 2, marks=slow),
        pytest.param(2, "full", False, 1, marks=slow),
        (3, "selective", True, 1),
        (3, "full", False, 2),
    ],
)
def test_every_stage_trains_as_plain_torch(stage, mode, lora, degree):
    for got, wanted in run_on_ranks(train_recomputed, stage, mode, lora, {"tensor_parallel": {"autotp_size": degree}}):
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=0)


def train_with_dropout(**options):
    engine = start(build("gpt2"), 3, **options)
    torch.manual_seed(1)
    return train(engine, [16] * 3)


@pytest.mark.gpu
def test_dropout_and_offloaded_inputs_on_a_gpu():
    got = run_on_gpu(train_with_dropout, recompute="selective", recompute_offload=True)
    # The backward of CUDA's attention sums in no fixed order. Other masks would change the losses by a percent.
    torch.testing.assert_close(got, run_on_gpu(train_with_dropout), rtol=1e-4, atol=0)


def device_bytes_after_forward(**options):
    engine = start(build(num_hidden_layers=5), 0, **options)
    ids = tokens(64, device=DEVICE)
    gc.collect()  # Or an earlier test's engine may be freed during the forward.
    before = torch.cuda.memory_allocated()
    hidden = engine.module.model(ids).last_hidden_state
    return torch.cuda.memory_allocated() - before, hidden.nbytes


def test_offloaded_inputs_leave_the_device():
    (kept, size), (offloaded, _) = (
        run_on_standin(device_bytes_after_forward, recompute="full", recompute_offload=on)[0] for on in (False, True)
    )
    assert kept - offloaded == 3 * size  # The last two copies may still be under way.
