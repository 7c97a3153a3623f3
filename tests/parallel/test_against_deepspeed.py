"""The same programs on dsbackend and on the real DeepSpeed: MoE routing, batch sizes and the scale of gradients."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.parallel_jobs import Job, Mlp, Model, attend, batch
from tests.support.ranks import Ranks, run_on_redirected_ranks, use_redirect
from tests.support.real_deepspeed import run_on_real_deepspeed, use_real_deepspeed


def route(cases):
    """A layer of one rank needs no engine."""
    from deepspeed.moe.layer import MoE

    results = []
    for options in cases:
        torch.manual_seed(0)
        options = dict(options)
        is_training = options.pop("training", True)
        layer = MoE(16, Mlp(None), num_experts=5, **options).train(is_training)
        with torch.no_grad():
            for param in layer.parameters():
                param.add_(torch.randn_like(param), alpha=0.3)
        tokens = torch.randn(3, 37, 16, requires_grad=True)
        output, balance_loss, counts = layer(tokens)
        (output.square().mean() + balance_loss).backward()
        gradients = {name: param.grad for name, param in layer.named_parameters()}
        results.append([output.detach(), balance_loss.detach(), counts, tokens.grad, gradients])
    return results


def test_routing_and_its_gradients():
    limits = [{}, {"capacity_factor": 0.6}, {"capacity_factor": 0.1, "min_capacity": 9}, {"drop_tokens": False}]
    limits += [{"training": False, "eval_capacity_factor": 1.3}, {"use_residual": True}]
    quiet = {"use_rts": False, "top2_2nd_expert_sampling": False}
    cases = [{"k": k, **quiet, **limit} for k, limit in itertools.product((1, 2, 3), limits)]
    # On the CPU even the noise is the same, draw for draw.
    cases += [{"k": 1}, {"k": 2}, {"noisy_gate_policy": "RSample"}, {"k": 2, "noisy_gate_policy": "Jitter"}]

    ours, theirs = run_on_redirected_ranks(route, cases)[0], run_on_real_deepspeed(route, cases)[0]

    for case, found, wanted in zip(cases, ours, theirs, strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, msg=lambda text, case=case: f"{case}: {text}")


def route_with_unused_tokens():
    from deepspeed.moe.layer import MoE

    torch.manual_seed(0)
    layer = MoE(16, Mlp(None), num_experts=3, use_rts=False)
    return [result.detach() for result in layer(torch.randn(40, 16), (torch.arange(40) % 3 > 0).long())]


def test_unused_tokens():
    torch.testing.assert_close(
        run_on_redirected_ranks(route_with_unused_tokens), run_on_real_deepspeed(route_with_unused_tokens)
    )


class Mixture(nn.Module):
    def __init__(self, ep_size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.embedding = nn.Embedding(23, 16)
        self.moe = MoE(16, Mlp(None), num_experts=4, ep_size=ep_size, k=2, top2_2nd_expert_sampling=False)

    def forward(self, ids, _labels):
        output, balance_loss, _ = self.moe(self.embedding(ids))
        return output.square().mean() + 0.1 * balance_loss


def train(kind, stage, sections, save_to=None, load_from=None):
    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
    from deepspeed.sequence.layer import DistributedAttention

    torch.manual_seed(0)
    model = Mixture(1 if load_from else 2) if kind == "experts" else Model(Job(key_heads=4))
    if kind == "automatic":
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=24, **sizes))
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    config = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "zero_allow_untested_optimizer": True}
    config |= {"gradient_clipping": 0.0, "zero_optimization": {"stage": stage}, **sections}
    # SGD shows the scale of the gradients, and Adam the state that a checkpoint carries.
    is_resumed = save_to or load_from
    optimizer = torch.optim.Adam(groups, lr=0.02, eps=1e-3) if is_resumed else torch.optim.SGD(groups, lr=0.5)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for block in model.blocks if kind == "sequence" else ():
        block.attention.ulysses = DistributedAttention(attend, dist.group.WORLD)
    if load_from:
        engine.load_checkpoint(load_from)
    losses = []
    for step in range(2 * engine.global_steps, 6):
        ids, labels = batch(step, 0, dist.get_rank() if kind == "experts" else 0)
        if kind == "sequence":
            ids, labels = (tensor.chunk(2, 1)[dist.get_rank()] for tensor in (ids, labels))
        loss = engine(input_ids=ids, labels=labels).loss if kind == "automatic" else engine(ids, labels)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        if save_to and step == 1:
            engine.save_checkpoint(save_to)
    return losses, int(engine.train_micro_batch_size_per_gpu()), engine.gradient_accumulation_steps()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "stage", "sections"),
    [
        ("experts", 0, {}),
        ("experts", 2, {}),
        ("automatic", 1, {"tensor_parallel": {"autotp_size": 2}}),
        ("sequence", 1, {"sequence_parallel_size": 2, "data_parallel_size": 1}),
        ("sequence", 2, {"sequence_parallel_size": 2}),
    ],
)
def test_batch_sizes_and_the_scale_of_gradients(kind, stage, sections):
    results = []
    for setup in (use_redirect, use_real_deepspeed):
        with Ranks(2, setup=setup) as ranks:
            results.append(ranks.run(train, kind, stage, sections))

    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sections"), [("experts", {}), ("automatic", {"tensor_parallel": {"autotp_size": 2}})]
)
def test_deepspeeds_checkpoint_resumes_without_its_parallelism(kind, sections, tmp_path):
    with Ranks(2, setup=use_real_deepspeed) as ranks:
        wanted = ranks.run(train, kind, 1, sections, save_to=str(tmp_path))

    found = run_on_redirected_ranks(train, kind, 2, {}, load_from=str(tmp_path))

    torch.testing.assert_close(found[0][0], wanted[0][0][2:], rtol=1e-4, atol=1e-5)
