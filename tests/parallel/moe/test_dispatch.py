"""Tokens reach their experts and come back with the right sums, by operations that are repeatable on CUDA."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dsbackend.parallel.moe.dispatch import Dispatcher, Routes
from dsbackend.parallel.moe.layer import MoE
from tests.support.ranks import DEVICE, run_on_gpu


class CollidingAdds(TorchDispatchMode):
    """Lists the operations that add several floats to one place. CUDA does that with atomics, in any order."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        if name.startswith(("index_add", "scatter_add")) and args[0].is_floating_point():
            index = args[2].sort(args[1] if args[2].dim() > 1 else 0)
            if (index.values.diff(dim=args[1] if args[2].dim() > 1 else 0) == 0).any():
                self.found.append(name)
        return operation(*args, **(kwargs or {}))


def test_no_sum_depends_on_the_order_of_atomics():
    layer, tokens = MoE(8, torch.nn.Linear(8, 8), num_experts=6, k=4), torch.randn(30, 8, requires_grad=True)
    with CollidingAdds() as adds:
        output, loss, _ = layer(tokens)
        (output.square().sum() + loss).backward()
        assert not adds.found
        tokens.index_select(0, torch.tensor([1, 1])).sum().backward()
    assert adds.found


def compare_with_a_dense_sum(num_tokens, kept_share, dtype=torch.float64):
    torch.manual_seed(0)
    tokens, weights = (torch.randn(num_tokens, width).to(DEVICE, dtype).requires_grad_() for width in (5, 3))
    matrices = torch.randn(4, 5, 7).to(DEVICE, dtype).requires_grad_()
    experts = torch.rand(num_tokens, 4).topk(3).indices.to(DEVICE)
    is_kept = (torch.rand(num_tokens, 3) < kept_share).to(DEVICE)
    chunks = [lambda rows, _, matrix=matrix: rows @ matrix for matrix in matrices]
    ours = Dispatcher(4)(tokens, Routes(experts, is_kept, weights), chunks)
    dense = torch.einsum("ti,tkio,tk->to", tokens, matrices[experts], weights * is_kept)
    results = [(out, *torch.autograd.grad(out.square().sum(), [tokens, weights, matrices])) for out in (ours, dense)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("num_tokens", "kept_share"), [(20, 1), (20, 0.3), (20, 0), (0, 1)])
def test_outputs_and_gradients_are_those_of_a_dense_sum(num_tokens, kept_share):
    compare_with_a_dense_sum(num_tokens, kept_share)


@pytest.mark.gpu
def test_so_they_are_on_a_gpu():
    run_on_gpu(compare_with_a_dense_sum, 20, 0.6, torch.float32)


@pytest.mark.parametrize("k", [1, 2, 3])
def test_unused_tokens_take_no_capacity_and_get_no_output(k):
    torch.manual_seed(0)
    options = {"capacity_factor": 0.0, "min_capacity": 3, "use_rts": False, "top2_2nd_expert_sampling": False}
    layer = MoE(4, nn.Linear(4, 4), num_experts=4, k=k, **options)
    tokens, is_used = torch.randn(20, 4), torch.arange(20) >= 17

    output, _, counts = layer(tokens, is_used)
    wanted, _, wanted_counts = layer(tokens[is_used])
    torch.testing.assert_close((output[is_used], counts), (wanted, wanted_counts))
    assert not output[~is_used].any()


@pytest.mark.parametrize("k", [1, 2, 3])
def test_rsample_varies_the_choice_in_training_only(k):
    torch.manual_seed(0)
    layer = MoE(4, nn.Linear(4, 4), num_experts=8, k=k, noisy_gate_policy="RSample", top2_2nd_expert_sampling=False)
    gate, tokens = layer.deepspeed_moe.gate, torch.randn(50, 4)
    assert not torch.equal(gate(tokens).experts, gate(tokens).experts)
    assert torch.equal(gate.eval()(tokens).experts, gate(tokens).experts)
