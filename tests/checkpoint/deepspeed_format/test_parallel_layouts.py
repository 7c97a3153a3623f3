"""DeepSpeed's tensor-parallel, pipeline and expert layouts, against what its own ranks hold."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.checkpoint.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import ADAM, start_megatron
from tests.support.ranks import Ranks, run_on_ranks
from tests.support.real_deepspeed import use_real_deepspeed

TOKENS = torch.arange(8).view(2, 4)


def config(stage, **extra):
    optimizer = {"type": "Adam", "params": {**ADAM, "torch_adam": True, "weight_decay": 0.0}}
    common = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "optimizer": optimizer}
    return common | {"zero_optimization": {"stage": stage}, **extra}


def on_new_ranks(work, *args, world=2):
    with Ranks(world, setup=use_real_deepspeed) as ranks:
        return ranks.run(work, *args)


def imported(out, path):
    """The weights and the first moments, by way of our format."""
    checkpoint.import_deepspeed(path, out)
    tensors = open_checkpoint(out).tensors
    moments = {n: torch.tensor(Reader().read(t.arrays["exp_avg"], n)) for n, t in tensors.items() if t.state_roles}
    return get_fp32_state_dict_from_zero_checkpoint(out), moments


def one_plain_step(model, loss):
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    loss.backward()
    optimizer.step()
    return model.state_dict(), {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()}


class Gated(nn.Module):
    """The gate and the value come from one fused weight, so a rank holds two spans of it."""

    def __init__(self):
        super().__init__()
        self.fused, self.down = nn.Linear(6, 16), nn.Linear(8, 6)

    def forward(self, tokens, labels):
        gate, value = self.fused(torch.sin(tokens[..., None] + torch.arange(6))).chunk(2, dim=-1)
        return SimpleNamespace(loss=self.down(gate.sigmoid() * value).square().mean())


GATED_CUTS = [
    {"patterns": [r".*fused\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*down\.weight$"], "partition_type": "row"},
]


def model_of(family):
    torch.manual_seed(0)
    if family == "gated":
        return Gated()
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=33, num_hidden_layers=1, **sizes))


def save_tensor_parallel(path, family, stage):
    import deepspeed

    cuts = {"partition_config": {"use_default_specs": False, "layer_specs": GATED_CUTS}} if family == "gated" else {}
    settings = config(stage, tensor_parallel={"autotp_size": 2, **cuts})
    engine = deepspeed.initialize(model=model_of(family), config=settings)[0]
    engine.backward(engine(TOKENS, labels=TOKENS).loss)
    engine.step()
    engine.save_checkpoint(path)
    model = model_of(family)
    return one_plain_step(model, model(TOKENS, labels=TOKENS).loss)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "stage"), [("llama", 0), ("llama", 2), ("gated", 1)])
def test_tensor_parallel_slices_join_to_the_state_of_one_process(family, stage, tmp_path):
    expected = on_new_ranks(save_tensor_parallel, str(tmp_path), family, stage)[0]
    torch.testing.assert_close(imported(tmp_path / "with_map", tmp_path), expected)

    # Older releases record only the lists of patterns.
    for file in tmp_path.glob("global_step1/*_model_states.pt"):
        content = torch.load(file)
        del content["universal_checkpoint_info"]["affine_map"]
        torch.save(content, file)
    torch.testing.assert_close(imported(tmp_path / "with_patterns", tmp_path), expected)


def save_megatron(path):
    import deepspeed

    engine = start_megatron(deepspeed, torch.arange(24.0))
    engine.save_checkpoint(path)
    return {name: value.tolist() for name, value in engine.module.state_dict().items()}


def load_megatron(path):
    engine = start_megatron(dsbackend, torch.zeros(24))
    engine.load_checkpoint(path)
    return {name: value.tolist() for name, value in engine.module.state_dict().items()}


@pytest.mark.slow
def test_slices_without_a_rule_load_only_into_a_job_of_the_same_degree(tmp_path):
    saved = on_new_ranks(save_megatron, str(tmp_path))
    with pytest.raises(CheckpointError, match="does not record how its slices join"):
        checkpoint.merge(tmp_path, tmp_path / "out")
    assert run_on_ranks(load_megatron, tmp_path) == saved


def save_pipeline(path, stage, is_tied):
    import deepspeed
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    def end(key):
        return TiedLayerSpec(key, nn.Linear, 6, 6, bias=False) if is_tied else LayerSpec(nn.Linear, 6, 6, bias=False)

    layers = [end("ends"), LayerSpec(nn.Linear, 6, 6), torch.tanh, nn.Tanh(), LayerSpec(nn.Linear, 6, 6), end("ends")]
    model = PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
    engine = deepspeed.initialize(model=model, config=config(stage))[0]
    engine.train_batch(iter([(torch.randn(2, 6), torch.randn(2, 6))]))
    engine.save_checkpoint(path)
    return held_by(engine)


def held_by(engine):
    from deepspeed.utils import safe_get_full_optimizer_state

    def moment(p):
        state = safe_get_full_optimizer_state(p, "exp_avg")
        return engine.optimizer.state[p]["exp_avg"] if state is None else state

    parameters = dict(engine.module.named_parameters())
    return {n: p.detach().clone() for n, p in parameters.items()}, {n: moment(p) for n, p in parameters.items()}


def union(per_rank):
    return tuple({name: value for held in per_rank for name, value in held[part].items()} for part in (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "is_tied"), [(0, False), (1, True)])
def test_pipeline_stages_join(stage, is_tied, tmp_path):
    expected = union(on_new_ranks(save_pipeline, str(tmp_path), stage, is_tied))
    torch.testing.assert_close(imported(tmp_path / "ours", tmp_path), expected)


class Mixture(nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.before = nn.Linear(6, 6)
        self.moe = MoE(6, nn.Linear(6, 6), num_experts=4, ep_size=2, min_capacity=1, use_rts=False)
        self.after = nn.Linear(6, 6)

    def forward(self, x):
        x, auxiliary, _ = self.moe(self.before(x))
        return self.after(x).square().mean() + auxiliary


def save_mixture(path, stage):
    """The weights before and after a step, under the experts' global numbers."""
    import deepspeed

    def weights():
        first = 2 * (dist.get_rank() % 2)
        state = engine.module.state_dict().items()
        return {n.replace("s.1.", f"s.{first + 1}.").replace("s.0.", f"s.{first}."): w.clone() for n, w in state}

    torch.manual_seed(dist.get_rank())
    engine = deepspeed.initialize(model=Mixture(), config=config(stage))[0]
    before = weights()
    engine.backward(engine(torch.randn(2, 16, 6)))
    engine.step()
    engine.save_checkpoint(path)
    return before, weights()


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "world"), [(0, 2), (2, 4)])
def test_experts_get_their_global_numbers(stage, world, tmp_path):
    before, after = union(on_new_ranks(save_mixture, str(tmp_path), stage, world=world))

    weights, moments = imported(tmp_path / "ours", tmp_path)

    torch.testing.assert_close(weights, after)
    gradients = {name: moment / (1 - 0.9) for name, moment in moments.items()}
    first_adam_step = {name: ADAM["lr"] * g / (g.abs() + ADAM["eps"]) for name, g in gradients.items()}
    torch.testing.assert_close({name: before[name] - step for name, step in first_adam_step.items()}, after)
