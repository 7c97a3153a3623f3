"""Dropout, idle experts, a client's own mpu, the data loader, the losses, and what is refused."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsbackend
from dsbackend import parallel
from dsbackend.checkpoint.job.consolidation import full_state_dict
from dsbackend.errors import ConfigError
from dsbackend.parallel.moe import MoE, utils
from dsbackend.parallel.sequence import UlyssesSPDataLoaderAdapter
from dsbackend.parallel.sequence.cross_entropy import vocab_sequence_parallel_cross_entropy
from dsbackend.parallel.sequence.tiling import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute
from tests.support.parallel_jobs import Job, Mlp, Model, batch, config_for, make_engine, refusal, sgd
from tests.support.ranks import run_on_ranks
from tests.support.strict import strict_transport

AUTOMATIC = {"tensor_parallel": {"autotp_size": 2}}


def engine_for(model, stage=0, mpu=None, **sections):
    config = config_for(stage, gradient_accumulation_steps=1, **sections)
    return dsbackend.initialize(model=model, optimizer=sgd(model), config=config, mpu=mpu)[0]


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.inner, self.fc2 = nn.Linear(8, 64), nn.Dropout(0.5), nn.Linear(64, 8)
        self.outer = nn.Dropout(0.5)

    def forward(self, x):
        hidden = self.inner(self.fc1(x))
        output = self.outer(self.fc2(hidden))
        self.masks = hidden != 0, output != 0
        return output


def dropout_masks():
    torch.manual_seed(dist.get_rank())
    model, x = Dropping(), torch.ones(8, 8, requires_grad=True)
    engine = engine_for(model, **AUTOMATIC)
    state = torch.get_rng_state()
    direct = torch.autograd.grad(engine(x).sum(), x)
    first = model.masks
    torch.set_rng_state(state)
    recomputed = torch.autograd.grad(checkpoint(engine, x, use_reentrant=False).sum(), x)
    engine(x)
    parallel.use_mpu(None)
    return SimpleNamespace(inner=first[0], outer=first[1], next=model.masks[0], direct=direct, recomputed=recomputed)


def test_dropout_differs_only_on_what_is_split():
    first, second = run_on_ranks(dropout_masks)

    assert torch.equal(first.outer, second.outer)
    assert not torch.equal(first.inner, second.inner)
    assert not torch.equal(first.inner, first.next)
    torch.testing.assert_close(first.recomputed, first.direct)


def train_with_idle_experts(stage):
    """Every token chooses expert 0, and the second rank has no tokens at all."""
    with strict_transport():
        torch.manual_seed(0)
        layer = MoE(16, Mlp(None), num_experts=4, ep_size=2, drop_tokens=False)
        nn.init.zeros_(layer.deepspeed_moe.gate.wg.weight).data[0] = 1
        engine = engine_for(layer, stage)
        before = full_state_dict(layer, engine.mesh)
        for _ in range(2):
            output, balance_loss, counts = engine(torch.ones(0 if dist.get_rank() else 5, 16))
            engine.backward(output.sum() + balance_loss)
            engine.step()
        after = full_state_dict(layer, engine.mesh)
    changed = {name.split(".")[3] for name in before or () if not torch.equal(before[name], after[name])}
    return counts.tolist(), changed - {"weight"}


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_experts_without_tokens_hang_nothing(stage):
    assert run_on_ranks(train_with_idle_experts, stage) == [([5, 0, 0, 0], {"0"}), ([0, 0, 0, 0], set())]


class OwnSlices(nn.Module):
    """As a Megatron-style program would make them, marked fully, in part, and not at all."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.whole = nn.Parameter(torch.ones(3))
        self.cut, self.marked, self.unmarked = (nn.Parameter(torch.randn(2, 3)) for _ in range(3))
        vars(self.cut).update(tensor_model_parallel=True, partition_dim=1)
        self.marked.model_parallel = True

    def forward(self):
        return sum(param.sum() for param in self.parameters())


def train_own_slices(folder):
    rank = dist.get_rank()
    alone = [dist.new_group([other]) for other in range(2)][rank]
    mpu = SimpleNamespace(get_data_parallel_group=lambda: alone, get_model_parallel_group=lambda: dist.group.WORLD)
    engine, other = (engine_for(OwnSlices(rank + shift), 1, mpu) for shift in (0, 10))
    engine.backward(engine())
    engine.step()
    engine.save_checkpoint(folder)
    other.load_checkpoint(folder)
    parallel.use_mpu(None)
    whole = full_state_dict(engine.module, engine.mesh)
    return float(engine.get_global_grad_norm()), engine.module.state_dict(), other.module.state_dict(), whole


def test_a_clients_own_slices_count_once_and_are_all_saved(tmp_path):
    results = run_on_ranks(train_own_slices, tmp_path)

    for norm, saved, loaded, _ in results:
        assert norm == pytest.approx((3 + 2 * 3 * 6) ** 0.5)
        torch.testing.assert_close(loaded, saved)
    torch.testing.assert_close(results[0][3]["cut"], torch.cat([saved["cut"] for _, saved, _, _ in results], 1))


def edit_slices(stage):
    engine = make_engine(Job(automatic=2, key_heads=1, stage=stage))
    with parallel.gathered_slices(engine.parameters()):
        seen = {name: param.detach().clone() for name, param in engine.module.named_parameters()}
        for param in engine.parameters():
            param.data.mul_(2)
    parallel.use_mpu(None)
    return seen, full_state_dict(engine.module, engine.mesh)


@pytest.mark.parametrize("stage", [1, 3])
def test_gathered_slices_are_whole_and_keep_edits(stage):
    (seen, edited), (other, _) = run_on_ranks(edit_slices, stage)

    wanted = dict(Model(Job(key_heads=1)).named_parameters())
    torch.testing.assert_close([seen, other], [wanted, wanted])
    torch.testing.assert_close({name: edited[name] / 2 for name in wanted}, wanted)


def split_losses():
    torch.manual_seed(0)
    rank, logits, labels = dist.get_rank(), 30 * torch.randn(6, 2, 7), torch.randint(7, (6, 2))
    labels[0] = -100
    whole = logits.clone().requires_grad_()
    wanted = F.cross_entropy(whole.transpose(1, 2), labels, label_smoothing=0.1)
    wanted_gradient = torch.autograd.grad(wanted, whole)[0].tensor_split(2, -1)[rank]
    parallel.initialize_model_parallel(2)
    own = logits.tensor_split(2, -1)[rank].requires_grad_()
    found = parallel.vocab_parallel_cross_entropy(own, labels, label_smoothing=0.1)
    torch.testing.assert_close((found, torch.autograd.grad(found, own)[0]), (wanted, wanted_gradient))
    with pytest.raises(IndexError, match="label 7 is outside the 7 classes"):
        parallel.vocab_parallel_cross_entropy(own, torch.full_like(labels, 7))
    with pytest.raises(IndexError):
        parallel.VocabParallelEmbedding(7, 2)(torch.tensor([7]))
    parallel.use_mpu(None)

    part = logits.chunk(2)[rank].requires_grad_()
    found = vocab_sequence_parallel_cross_entropy(part, labels.chunk(2)[rank], dist.group.WORLD)
    wanted = F.cross_entropy(whole.transpose(1, 2), labels, reduction="none")
    wanted_gradient = torch.autograd.grad(wanted.sum(), whole)[0].chunk(2)[rank]
    torch.testing.assert_close((found, torch.autograd.grad(found.sum(), part)[0]), (wanted, wanted_gradient))


def test_split_losses_equal_torchs():
    run_on_ranks(split_losses)


def load_parts():
    """The ranks' batches differ in size, length and number."""
    rank = dist.get_rank()
    ids = torch.arange(4 + 2 * rank).expand(1 + rank, -1) + 10 * rank
    batches = [{"input_ids": ids, "position_ids": ids % 10, "labels": ids, "source": [rank]}] * (2 - rank)
    loader = UlyssesSPDataLoaderAdapter(batches, rank, dist.group.WORLD, 2, "cpu")
    epochs = [[(part["shift_labels"].tolist(), part["source"]) for part in loader] for _ in range(2)]
    odd = [{name: torch.zeros(1, 4 + rank) for name in ("input_ids", "position_ids", "labels")}]
    return epochs, refusal(next, UlyssesSPDataLoaderAdapter(odd, rank, dist.group.WORLD, 2, "cpu"))


def test_the_loader_splits_each_ranks_batch_in_turn():
    (first, message), (second, other_message) = run_on_ranks(load_parts)

    assert first == 2 * [[([[1, 2]], [0]), (2 * [[11, 12, 13]], [1]), ([[1, 2]], [0])]]
    assert second == 2 * [[([[3, -100]], [0]), (2 * [[14, 15, -100]], [1]), ([[3, -100]], [0])]]
    assert "pad_to_multiple_of=2" in message
    assert message == other_message


def test_tiles_equal_the_whole():
    torch.manual_seed(0)
    mlp, x, y = Mlp(None), torch.randn(2, 7, 16, requires_grad=True), torch.randn(2, 7, 16)

    def loss(module, x, y):
        return (module(x) * y).sum()

    def with_gradients(value):
        return value, torch.autograd.grad(value, [x, *mlp.parameters()])

    for tiled in (
        (TiledMLP.apply(Mlp.forward, mlp, x, 3, None) * y).sum(),
        TiledFusedLogitsLoss.apply(loss, mlp, x, y, None, 3, None, "sum"),
        sequence_tiled_compute(loss, 7, 3, {"x": x, "y": y}, {"module": mlp}, "x", None, 0, "sum"),
    ):
        torch.testing.assert_close(with_gradients(tiled), with_gradients(loss(mlp, x, y)))


class UnusualNames(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.widen, self.narrow = nn.Linear(4, 6), nn.Linear(6, 4)
        self.fused, self.join = nn.Linear(4, 10), nn.Linear(5, 4)

    def forward(self, x):
        gate, value = self.fused(self.narrow(self.widen(x).tanh())).chunk(2, -1)
        return self.join(gate * value).square().sum()


def step_by_rules():
    rules = [
        {"patterns": [r"widen\.weight$"], "partition_type": "column"},
        {"patterns": ["fused"], "partition_type": "COLUMN", "shape": [2, -1], "partition_dim": 0},
        {"patterns": ["narrow", "join"], "partition_type": "row"},
    ]
    results = []
    for size in (1, 2):
        model = dsbackend.tp_model_init(UnusualNames(), size, torch.float32)
        engine = engine_for(model, tensor_parallel={"partition_config": {"layer_specs": rules}})
        engine.backward(engine(torch.ones(3, 4)))
        engine.step()
        results.append(full_state_dict(model, engine.mesh))
    parallel.use_mpu(None)
    return results, model.narrow.weight.shape


def test_the_config_may_name_the_layers():
    (whole, split), shape = run_on_ranks(step_by_rules)[0]

    assert shape == (4, 3)
    torch.testing.assert_close(split, whole)


def three_heads():
    model = Model(Job())
    for layer in ("q_proj", "k_proj", "v_proj"):
        setattr(model.blocks[1].attention, layer, nn.Linear(16, 12))
    model.blocks[1].attention.o_proj = nn.Linear(12, 16)
    return model


def layers_without_their_mpu():
    parallel.initialize_model_parallel(2)
    engine_for(parallel.ColumnParallelLinear(4, 4))


def layer_with_three_heads():
    parallel.initialize_model_parallel(2)
    parallel.ColumnParallelLinear(4, 12, head_size=4)


def refusals():
    model = three_heads()
    messages = {
        "3 attention heads of blocks.1.attention. Use one of [1, 3]": refusal(engine_for, model, **AUTOMATIC),
        "3 heads. Use one of [1, 3]": refusal(layer_with_three_heads),
        "world size, 2: one of [1, 2]": refusal(engine_for, Mlp(None), tensor_parallel={"autotp_size": 3}),
        "hold experts. Use one of [1, 2]": refusal(engine_for, MoE(16, Mlp(None), 4, ep_size=4)),
        "has no layers that can be split": refusal(engine_for, nn.Linear(2, 2), **AUTOMATIC),
        "Give `initialize` the mpu": refusal(layers_without_their_mpu),
        "different inputs": refusal(engine_for(Model(Job()), **AUTOMATIC), *batch(0, 0, dist.get_rank())),
        "autotp_size, 1: one of [1]": refusal(engine_for, Mlp(None), sequence_parallel_size=2, **AUTOMATIC),
        "tp_model_init was given 1": refusal(
            engine_for, dsbackend.tp_model_init(Mlp(None), 1, torch.float32), **AUTOMATIC
        ),
    }
    return messages, model.blocks[0].attention.q_proj.weight.shape


def test_what_cannot_run_is_refused_on_every_rank():
    for messages, shape_after_refusal in run_on_ranks(refusals):
        assert shape_after_refusal == (16, 16)
        for wanted, message in messages.items():
            assert wanted in message


def test_experts_that_do_not_divide():
    with pytest.raises(ConfigError, match=r"6 experts. Use one of \[1, 2, 3, 6\]"):
        MoE(16, Mlp(None), num_experts=6, ep_size=4)


def test_the_helpers_put_experts_into_groups_of_their_own():
    model = nn.Sequential(nn.Linear(4, 4), MoE(4, nn.Linear(4, 4, bias=False), num_experts=3))
    shared, of_experts = utils.split_params_into_shared_and_expert_params(model.parameters())
    assert (utils.has_moe_layers(model), len(shared), len(of_experts)) == ((True, 3), 3, 3)

    groups = utils.configure_moe_param_groups(list(model.parameters()))
    assert [(group["name"], utils.is_moe_param_group(group)) for group in groups] == [
        ("dense-params", False),
        ("ep_size_1", True),
    ]
    assert utils.configure_moe_param_groups(groups) is groups

    whole = {"params": model.parameters(), "lr": 0.5}
    groups = utils.split_params_into_different_moe_groups_for_optimizer(whole, max_group_size=32)
    assert [(len(group["params"]), group["lr"]) for group in groups] == [(3, 0.5), (2, 0.5), (1, 0.5)]
