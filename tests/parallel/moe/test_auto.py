"""A transformers model with `expert_parallel` trains as it does in one process, and every export has all experts."""

import csv
from functools import partial

import pytest
import torch
import torch.distributed as dist

from dsbackend.checkpoint.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from dsbackend.config import load_config
from dsbackend.errors import CommunicationError, ConfigError, UnsupportedError, UsageError
from tests.support.expert_jobs import (
    VOCAB,
    assert_same_weights,
    config_for,
    loss_of,
    make_engine,
    make_model,
    train,
    train_plain,
)
from tests.support.ranks import DEVICE, run_on_ranks

OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
SHARDED_SEQUENCE = {"tensor_parallel": {"autotp_size": 2}, "dsbackend": {"autotp_shards_sequence": True}}
slow = pytest.mark.slow


def train_both_ways(config, options, recompute=None):
    # Other ranks start from other weights, and must get rank 0's.
    model = make_model(**options, seed=dist.get_rank())
    if recompute is not None:
        model.gradient_checkpointing_enable({"use_reentrant": recompute})
    engine = make_engine(model, config)
    degree = config["expert_parallel"]["autoep_size"]
    stack = next(param for name, param in model.named_parameters() if name.endswith("down_proj"))
    assert getattr(stack, "ds_shape", stack.shape)[0] == options.get("experts", 4) // degree
    assert_same_weights(train(engine), train_plain(make_model(**options), engine.mesh["dp"].size))


@pytest.mark.parametrize(
    ("world", "config", "options"),
    [
        (2, config_for(0, 2), {"experts": 2, "family": "gpt_oss"}),
        (2, config_for(1, 2), {"experts": 16}),
        (2, config_for(2, 1), {}),
        (2, config_for(3, 2, OFFLOAD), {"experts": 6, "moe_intermediate_size": 5}),
        pytest.param(4, config_for(3, 2), {"experts": 16, "family": "gpt_oss"}, marks=slow),
        (2, config_for(3, 2), {"lora": True}),
        (2, config_for(2, 2), {"lora": True, "experts": 2, "family": "gpt_oss"}),
        (2, config_for(1, 2, tensor_parallel={"autotp_size": 2}), {"family": "mixtral"}),
        pytest.param(4, config_for(3, 2, tensor_parallel={"autotp_size": 2}), {}, marks=slow),
        pytest.param(4, config_for(0, 2), {}, marks=slow),
        pytest.param(2, config_for(2, 2, **SHARDED_SEQUENCE), {}, marks=slow, id="sharded-sequence"),
        pytest.param(4, config_for(3, 2, {"mics_shard_size": 2}), {}, marks=slow),
        pytest.param(4, config_for(2, 4, OFFLOAD), {"experts": 20}, marks=slow),
        pytest.param(4, config_for(3, 2, {"zero_hpz_partition_size": 2}), {"lora": True}, marks=slow),
    ],
)
def test_training_equals_one_process(world, config, options):
    run_on_ranks(train_both_ways, config, options, world=world)


@pytest.mark.parametrize(("stage", "reentrant"), [(2, True), (3, False)])
def test_so_it_does_with_recomputation(stage, reentrant):
    # Reentrant checkpointing gives transformers' auxiliary loss no gradient.
    run_on_ranks(train_both_ways, config_for(stage, 2), {"output_router_logits": not reentrant}, reentrant)


def train_compiled():
    model = make_model()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    assert_same_weights(train(make_engine(model, config_for(3, 2))), train_plain(make_model(), 2))


@slow
def test_so_it_does_with_compiled_blocks():
    run_on_ranks(train_compiled)


def route_all_to_rank_zero(stage):
    def biased():
        model = make_model(experts=8)
        for layer in model.model.layers:
            layer.mlp.gate.register_forward_hook(lambda _, args, out: (*out[:2], out[2] % 2))
        return model

    assert_same_weights(train(make_engine(biased(), config_for(stage, 2))), train_plain(biased(), 2))


def test_a_rank_may_get_no_tokens():
    run_on_ranks(route_all_to_rank_zero, 3)


class WithTower(torch.nn.Module):
    """A language model, and a tower that runs only for samples with an image."""

    def __init__(self, has_experts):
        super().__init__()
        self.text = make_model()
        blocks = (torch.nn.Linear(16, 16) for _ in range(3))
        self.tower = torch.nn.ModuleList([make_model(seed=1).model.layers[0].mlp] if has_experts else blocks)

    def forward(self, ids, has_image):
        hidden = self.text.model.embed_tokens(ids)
        for block in self.tower if has_image else ():
            hidden = hidden + block(hidden)
        return self.text(inputs_embeds=hidden, labels=ids).loss


def loss_with_some_images(images, model, step, replica, device=DEVICE):
    ids = torch.randint(2, VOCAB, (2, 6), generator=torch.Generator().manual_seed(10 * step + replica)).to(device)
    return model(ids, has_image=(step, replica) in images)


def train_with_some_images(images):
    loss = partial(loss_with_some_images, images)
    engine = make_engine(WithTower(False), config_for(3, 2, {"stage3_max_reuse_distance": 0}))
    assert_same_weights(train(engine, range(4), loss), train_plain(WithTower(False), 2, 4, loss))


@pytest.mark.parametrize("images", [[(0, 0), (1, 1), (2, 0), (3, 1)], [(2, 1), (3, 0)]], ids=["at once", "later"])
def test_at_stage_3_the_ranks_may_run_different_dense_layers(images):
    run_on_ranks(train_with_some_images, images)


def skip_a_towers_experts(stage):
    engine = make_engine(WithTower(True), config_for(stage, 2))
    with pytest.raises(CommunicationError, match=r"is at (tower.0|text.model.layers.0.mlp).experts.*an image or none"):
        loss_with_some_images([(0, 0)], engine, 0, dist.get_rank())
    engine.runtime.close("the ranks have diverged")


@pytest.mark.parametrize("stage", [1, 3])
def test_ranks_that_are_at_different_experts_get_an_error(stage):
    run_on_ranks(skip_a_towers_experts, stage)


def resume_and_export(folder, layouts, options):
    for step, (stage, degree) in enumerate(layouts):
        engine = make_engine(make_model(**options, seed=step), config_for(stage, degree))
        if step:
            engine.load_checkpoint(folder)
        weights = train(engine, [step])
        engine.save_checkpoint(folder)
    engine.save_16bit_model(folder)
    plain = make_model(**options)
    wanted = train_plain(plain, dist.get_world_size(), len(layouts))
    assert_same_weights(weights, wanted)
    assert_same_weights(torch.load(folder / "pytorch_model.bin", weights_only=True), wanted)
    assert_same_weights(get_fp32_state_dict_from_zero_checkpoint(folder), wanted)
    if options.get("lora"):
        merged = {name: values.cpu() for name, values in engine.full_parameters(merge_lora=True)}
        assert_same_weights(merged, dict(plain.merge_and_unload().named_parameters()))


@pytest.mark.parametrize(
    ("world", "layouts", "options"),
    [
        (2, [(3, 2), (1, None), (2, 2)], {}),
        pytest.param(2, [(2, None), (3, 2)], {"lora": True}, marks=slow),
        pytest.param(4, [(1, 4), (3, 2), (0, 1), (2, 2)], {"lora": True, "family": "gpt_oss"}, marks=slow),
    ],
)
def test_checkpoints_resume_at_any_degree_and_exports_hold_all_experts(tmp_path, world, layouts, options):
    run_on_ranks(resume_and_export, tmp_path, layouts, options, world=world)


def misuse(folder):
    for config, error, message in [
        (config_for(1, 4), ConfigError, r"autoep_size is 4.*4 experts.*2 ranks.*\[1, 2\]"),
        ({"expert_parallel": {"enabled": True, "preset_model": "mixtral"}}, ConfigError, "preset_model.*qwen3_moe"),
    ]:
        with pytest.raises(error, match=message):
            make_engine(make_model(), config_for(1, 2) | config)
    with pytest.raises(UnsupportedError, match="no experts with the interface"):
        make_engine(torch.nn.Linear(2, 2), config_for(1, 2))

    model = make_model()
    train(make_engine(model, config_for(1, 2)), [0])
    with pytest.raises(UsageError, match="save_16bit_model"):
        torch.save(model.state_dict(), folder / str(dist.get_rank()))
    with pytest.raises(ConfigError, match="autoep_size 2"):
        make_engine(model, config_for(1, None))
    # A second engine of the same degree is fine, and a full state dict loads.
    model.load_state_dict(make_model().state_dict())
    assert_same_weights(train(make_engine(model, config_for(3, 2))), train_plain(make_model(), 2))


def test_what_cannot_work_is_refused(tmp_path):
    run_on_ranks(misuse, tmp_path)


@pytest.mark.parametrize(
    ("key", "default", "other"),
    [
        ("top_k", "auto", 2),
        ("route_norm", None, False),
        ("route_scale", 1.0, 0),
        ("load_balance_coeff", None, 1e-3),
        ("expert_tensor_parallel_size", 1, 2),
        ("comm_backend", "comm", "deepep"),
        ("overlap_weight_grad", False, True),
        ("moe_layer_pattern", None, "layers.*"),
    ],
)
def test_keys_that_would_change_something_are_refused_by_name(key, default, other):
    assert not load_config({"expert_parallel": {"enabled": True, key: default}}).auto_keys
    with pytest.raises(UnsupportedError, match=f"expert_parallel.{key}"):
        load_config({"expert_parallel": {"enabled": True, key: other}})


def monitor_load(folder):
    model = make_model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    engine = make_engine(model, config_for(2, 2, csv_monitor=monitor))
    loss_of(engine.eval(), 7, dist.get_rank())
    train(engine.train(), [0])
    engine.destroy()


def test_monitors_show_each_experts_share_of_all_ranks_tokens(tmp_path):
    run_on_ranks(monitor_load, tmp_path)
    model, chosen = make_model(), []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, out: chosen.append(out[2].flatten()))
    for replica in range(2):
        loss_of(model, 0, replica, "cpu")
    shares = torch.cat(chosen).bincount(minlength=4) / 48

    def read(tag):
        with (tmp_path / "job" / f"Train_Experts_model.layers.1.mlp.experts_{tag}.csv").open() as file:
            return float(list(csv.reader(file))[1][1])

    assert [read(f"expert_{index}") for index in range(4)] == pytest.approx(shares.tolist())
    assert read("max_over_mean") == pytest.approx(4 * shares.max().item())
