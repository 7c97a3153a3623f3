"""Stacked experts on a GPU: grouped products, one wait for the device in a layer, and all-to-alls under compute."""

import warnings
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from dsbackend.distributed.group import Work
from dsbackend.parallel.moe import grouped
from tests.support.expert_jobs import config_for, loss_of, make_engine, make_model
from tests.support.gpu_standin import checker
from tests.support.ranks import GPU, SHARED_CARD_BACKEND, run_on_gpu, run_on_standin

BF16 = {"bf16": {"enabled": True}}


def as_on_hopper():
    """The stand-in is an older card, which has no grouped kernel."""
    capability = (9, 0) if GPU == "standin" else torch.cuda.get_device_capability()
    return patch.object(torch.cuda, "get_device_capability", lambda device=None: capability)


def compare_with_the_eager_experts(family, num_experts):
    plain = make_model(family, num_experts).bfloat16().float().model.layers[0].mlp.experts
    engine = make_engine(make_model(family, num_experts), config_for(1, 2, **BF16))
    experts = engine.module.model.layers[0].mlp.experts
    torch.manual_seed(0)
    tokens, weights, grads = (torch.randn(2, 37, width).bfloat16().float() for width in (16, 2, 16))
    choices = torch.randint(max(num_experts - 3, 2), (2, 37, 2))  # Of many experts, the last get no token.
    rank = dist.get_rank()

    wanted = plain(tokens.requires_grad_().flatten(0, 1), choices.flatten(0, 1), weights.flatten(0, 1)).view(2, 37, 16)
    grad_tokens, *grad_weights = torch.autograd.grad(wanted, [tokens, *plain.parameters()], grads)
    wanted = [wanted[rank], grad_tokens[rank], *(grad.chunk(2)[rank] for grad in grad_weights)]

    own_tokens, own_weights, own_grads = (each[rank].to("cuda", torch.bfloat16) for each in (tokens, weights, grads))
    with as_on_hopper(), patch.object(F, "grouped_mm", wraps=F.grouped_mm) as kernel:
        output = experts(own_tokens, choices[rank].cuda(), own_weights)
        got = [output, *torch.autograd.grad(output, [own_tokens, *experts.parameters()], own_grads)]
        if torch.cuda.get_device_capability()[0] in (9, 10):
            assert kernel.called
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.float().cpu() - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "num_experts"), [("qwen3_moe", 16), ("gpt_oss", 16), ("qwen3_moe", 2)])
def test_grouped_products_match_the_eager_experts(family, num_experts):
    run_on_gpu(compare_with_the_eager_experts, family, num_experts)


def watch_a_layer(num_experts, config):
    """Returns the waits for the device, and the order of transfers (start, wait) and products, forward and backward."""
    engine = make_engine(make_model(experts=num_experts, num_hidden_layers=1, output_router_logits=False), config)
    engine.backward(loss_of(engine, 0, dist.get_rank(), "cuda"))
    engine.step()
    experts = engine.module.model.layers[0].mlp.experts
    tokens, weights = (torch.randn(24, width, device="cuda", dtype=experts.down_proj.dtype) for width in (16, 2))
    choices = torch.randint(num_experts, (24, 2), device="cuda")
    events = []

    def noting(kind, name, letter):
        function = getattr(kind, name)
        return patch.object(kind, name, lambda *args: (events.append(letter), function(*args))[1])

    def grouped_mm(*args, kernel=F.grouped_mm, **kwargs):
        """The stand-in has only torch's loop for it, which reads the offsets as Hopper's kernel does not."""
        before = checker.counts["host syncs"]
        output = kernel(*args, **kwargs)
        checker.counts["host syncs"] = before
        return output

    checker.reset()
    starts, waits = noting(Work, "__init__", "s"), noting(Work, "wait", "w")
    with (
        as_on_hopper(),
        starts,
        waits,
        noting(grouped._Products, "_multiply", "p"),
        patch.object(F, "grouped_mm", grouped_mm),
    ):
        output = experts(tokens.requires_grad_(), choices, weights)
        torch.autograd.grad(output.sum(), [tokens, experts.down_proj])
    return checker.counts["host syncs"], "".join(events)


@pytest.mark.parametrize(
    ("num_experts", "num_transfers", "config"),
    [(16, 4, config_for(1, 2, **BF16)), (16, 4, config_for(1, 2)), (2, 2, config_for(1, 2, **BF16))],
)
def test_a_layer_waits_once_and_always_computes_under_a_transfer(num_experts, num_transfers, config):
    for host_syncs, events in run_on_standin(watch_a_layer, num_experts, config):
        assert host_syncs == 1
        assert events.count("s") == 1 + 4 * num_transfers
        assert events.count("p") == 4 * num_transfers
        in_flight = [events[:at].count("s") - events[:at].count("w") for at, kind in enumerate(events) if kind == "p"]
        assert min(in_flight) >= 1, events


def count_synchronizing_calls():
    engine = make_engine(make_model(experts=16, num_hidden_layers=1), config_for(1, 2, **BF16))
    experts = engine.module.model.layers[0].mlp.experts
    tokens, weights = (torch.randn(24, width, device="cuda", dtype=torch.bfloat16) for width in (16, 2))
    choices = torch.randint(16, (24, 2), device="cuda")
    for mode in ("default", "warn"):  # The first call sets things up.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                output = experts(tokens.requires_grad_(), choices, weights)
                torch.autograd.grad(output.sum(), [tokens, *experts.parameters()])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]


@pytest.mark.gpu
@pytest.mark.skipif(SHARED_CARD_BACKEND == "gloo", reason="Gloo itself waits for the device.")
def test_cuda_itself_sees_one_wait():
    for places in run_on_gpu(count_synchronizing_calls):
        assert len(places) == 1, places
