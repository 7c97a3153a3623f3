"""Unusual folders that the real DeepSpeed writes, and exports of weights that have no optimizer."""

import collections
import datetime
import shutil
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.deepspeed_format.masters import Matcher
from dsbackend.checkpoint.format import pickles, records
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.checkpoint.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as merged
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import Job, Model, batch, plain_run, run, train, weights_of
from tests.support.ranks import run_on_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed


def real_save(job, steps, folder, **options):
    return run_on_real_deepspeed(run, "deepspeed", job, range(steps), save=folder, tag="last", **options)[0]["weights"]


def assert_rounds_to(found, weights):
    torch.testing.assert_close({name: found[name].to(t.dtype) for name, t in weights.items()}, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second"), [(Job(2, "bf16"), Job(2)), (Job(3), Job(3, "bf16")), (Job(3), Job(1)), (Job(2), Job(3))]
)
def test_a_rerun_into_a_tag_is_read_and_not_what_it_left_over(first, second, tmp_path):
    real_save(first, 1, tmp_path)
    weights = real_save(second, 2, tmp_path)
    assert_rounds_to(merged(tmp_path), weights)


def test_two_whole_saves_in_a_tag_are_refused(tmp_path):
    real_save(Job(3), 1, tmp_path)
    real_save(Job(0), 2, tmp_path)
    with pytest.raises(CheckpointError, match="two saves"):
        merged(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_newer_model_files_beside_older_shards_are_refused(stage, tmp_path):
    real_save(Job(stage, "bf16"), 1, tmp_path / "old")
    real_save(Job(stage, "bf16"), 3, tmp_path / "new")
    for path in (tmp_path / "new/last").glob("*model_states.pt"):
        shutil.copy(path, tmp_path / "old/last")
    with pytest.raises(CheckpointError, match="two saves"):
        merged(tmp_path / "old")


def save_after_a_restart(stage, folder):
    import deepspeed

    engine = Job(stage).start(deepspeed)
    engine.global_steps = 100  # As after a load without the optimizer's state.
    train(engine, range(1))
    engine.save_checkpoint(str(folder))
    return weights_of(deepspeed, engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_step_counts_that_differ_do_not_make_two_saves(stage, tmp_path):
    weights = run_on_real_deepspeed(save_after_a_restart, stage, tmp_path)[0]
    assert_rounds_to(merged(tmp_path), weights)


def wrapped(seed):
    model = Model(seed)
    model.blocks[0].register_buffer("count", torch.tensor(float(seed)))
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    model.embed = checkpoint_wrapper(model.embed)
    return model


def train_wrapped(backend, stage, folder, saves):
    backend = __import__(backend)
    engine = Job(stage).start(backend, wrapped(0 if saves else 1))
    if saves:
        train(engine, range(1))
        engine.save_checkpoint(str(folder))
    else:
        engine.load_checkpoint(str(folder))
    saved = weights_of(backend, engine)
    train(engine, range(1, 2))
    return saved, weights_of(backend, engine)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_model_with_checkpoint_wrapper_merges_and_resumes(stage, tmp_path):
    saved, later = run_on_real_deepspeed(train_wrapped, "deepspeed", stage, tmp_path, True)[0]
    torch.testing.assert_close(dict(merged(tmp_path)), saved, rtol=0, atol=0)
    assert open_checkpoint(tmp_path).tensors["blocks.0.count"].kind == "buffer"
    torch.testing.assert_close(run_on_ranks(train_wrapped, "dsbackend", 2, tmp_path, False)[0][1], later)


class Settings(dict):
    pass


class History(list):
    pass


def containers():
    window = collections.deque([0.5, collections.deque()], maxlen=9)
    return {
        "windows": (window, collections.defaultdict(collections.deque, loss=window)),
        "counts": collections.defaultdict(int, a=1),
        "other": [frozenset([1]), range(3), datetime.datetime(2020, 1, 2), collections.defaultdict(list, a=[1])],
    }


def test_containers_in_the_clients_state_are_read_and_carried(tmp_path):
    own = {"own": [Settings(a=History([1]))]}
    weights = real_save(Job(1), 1, tmp_path / "saved", client_state=containers() | own)
    assert_rounds_to(merged(tmp_path / "saved"), weights)

    checkpoint.import_deepspeed(tmp_path / "saved", tmp_path / "ours")
    state = records.unpack(open_checkpoint(tmp_path / "ours"), "client-0", inert=True)
    assert repr({key: state[key] for key in containers()}) == repr(containers())
    assert isinstance(state["own"][0], pickles.Stub)
    tag = checkpoint.export_deepspeed(tmp_path / "ours", tmp_path / "back", 1, 0)
    (settings,) = torch.load(tag / "mp_rank_00_model_states.pt", weights_only=False)["own"]
    assert (type(settings), type(settings["a"]), settings) == (Settings, History, {"a": [1]})


class Blocks(nn.Sequential):
    def forward(self, tokens):
        return super().forward(torch.eye(11, dtype=torch.bfloat16)[tokens]).float()[:, 0].exp().sum()


def save_norms(folder, frozen, groups, nested):
    """The norms' weights move too little to differ from 1 in bf16."""
    import deepspeed

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(11, 11, bias=False), nn.RMSNorm(11, eps=1e-5)) for _ in range(3)]
    model = Blocks(*(blocks if nested else (layer for block in blocks for layer in block)))
    names, params = zip(*model.named_parameters(), strict=True)
    for index in frozen:
        params[index].requires_grad_(False)
    optimizer = torch.optim.Adam([{"params": [params[index] for index in group]} for group in groups], 3e-4)
    engine = Job(0, "bf16").start(deepspeed, model, lambda _: optimizer)
    train(engine, range(2))
    engine.save_checkpoint(str(folder))
    named = [[names[index] for index in group] for group in groups]
    masters = dict(zip(sum(named, []), sum(engine.optimizer.fp32_groups, []), strict=True))  # noqa: RUF017
    return named, {name: tensor.detach().float() for name, tensor in (model.state_dict() | masters).items()}


@pytest.mark.parametrize(
    ("frozen", "groups", "nested", "is_known"),
    [
        ([0, 1], [[2, 4], [3, 5]], False, True),
        ([2, 3], [[0, 4], [1, 5]], True, True),
        ([], [[4, 5], [2, 3], [0, 1]], False, True),
        ([2, 3], [[0, 4], [1, 5]], False, False),
        ([3], [[0, 2, 4], [1, 5]], True, False),
        ([], [[0, 2, 4], [5], [1, 3]], True, False),
    ],
)
def test_stage_0_masters_get_their_own_names_or_none(frozen, groups, nested, is_known, tmp_path):
    named, masters = run_on_real_deepspeed(save_norms, tmp_path, frozen, groups, nested)[0]
    if not is_known:
        with pytest.raises(CheckpointError, match=r"cannot be told apart.*--groups"):
            merged(tmp_path)
        assert_rounds_to(masters, load_file(checkpoint.merge(tmp_path, tmp_path / "rounded", dtype="bf16")[0]))
    (path,) = checkpoint.merge(tmp_path, tmp_path / "out", groups=None if is_known else named)
    assert_rounds_to(load_file(path), masters)


def test_round_robin_order_does_not_reach_an_export(tmp_path):
    job = Job(2, zero={"round_robin_gradients": True})
    whole = run_on_real_deepspeed(run, "deepspeed", job, range(2), save=tmp_path / "saved", save_at=1)[0]
    checkpoint.export_deepspeed(tmp_path / "saved", tmp_path / "between", 2, 1)
    checkpoint.export_deepspeed(tmp_path / "between", tmp_path / "out", 2, 3)
    resumed = run_on_real_deepspeed(run, "deepspeed", Job(3, seed=1), range(1, 2), load=tmp_path / "out")[0]
    torch.testing.assert_close(resumed["weights"], whole["weights"])


def save_within_a_window(folder):
    engine = Job(2).start(dsbackend)
    train(engine, range(1))
    engine.backward(engine(batch(1, 0)))
    engine.step()
    engine.save_checkpoint(folder)


def test_an_export_from_an_open_window_starts_that_window_again(tmp_path):
    run_on_ranks(save_within_a_window, tmp_path / "saved")
    checkpoint.export_deepspeed(tmp_path / "saved", tmp_path / "out", 2, 2)
    resumed = run_on_real_deepspeed(run, "deepspeed", Job(2, seed=1), range(1, 2), load=tmp_path / "out")[0]
    torch.testing.assert_close(resumed["weights"], dict(plain_run(2)[0].state_dict()))


def sequential(seed):
    """In the alphabet "10" comes before "2", and a bias before its weight."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(11)), nn.BatchNorm1d(3))
    model[-1].running_mean.normal_()
    return model


def named(seed):
    torch.manual_seed(seed)
    return nn.Sequential(collections.OrderedDict(up=nn.Linear(3, 3), down=nn.Linear(3, 3)))


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=11, tie_word_embeddings=True))


def start(backend, model, stage, has_optimizer=True):
    optimizer = torch.optim.Adam(model.parameters()) if has_optimizer else None
    return Job(stage).start(backend, model, lambda _: optimizer)


def load_weights(make, stage, folder):
    import deepspeed

    engine = start(deepspeed, make(1), stage)
    engine.load_checkpoint(str(folder), load_module_only=True)
    return weights_of(deepspeed, engine)


def save_ours(make, folder, has_optimizer):
    start(dsbackend, make(0), 0, has_optimizer).save_checkpoint(folder)
    dist.barrier()


def assert_exports(make, source, stage, out, **options):
    checkpoint.export_deepspeed(source, out, 2, stage, **options)
    assert checkpoint.verify(out)["ok"]
    found = run_on_real_deepspeed(load_weights, make, stage, out)[0]
    torch.testing.assert_close(found, dict(make(0).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("kind", ["sequential", "named", "merged", "merged_and_split", "without_optimizer"])
def test_deepspeed_gets_the_same_weights_from_any_export(kind, stage, tmp_path):
    make, source, options = sequential if kind == "sequential" else named, tmp_path / "model.safetensors", {}
    if kind in ("sequential", "named"):
        save_file(make(0).state_dict(), source)
    else:
        run_on_ranks(save_ours, make, source := tmp_path / "saved", kind != "without_optimizer")
    if kind.startswith("merged"):
        checkpoint.merge(source, source := tmp_path / "merged", max_shard_size=50)
    if kind.endswith("split"):
        checkpoint.split(source, source := tmp_path / "split", 3)
    if kind == "named" and stage == 3:
        with pytest.raises(CheckpointError, match=r"position.*--groups"):
            checkpoint.export_deepspeed(source, tmp_path / "out", 2, stage)
        options = {"groups": [list(make(0).state_dict())]}
    assert_exports(make, source, stage, tmp_path / "out", **options)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_transformers_model_is_exported_in_its_own_order_with_its_ties(stage, tmp_path):
    llama(0).save_pretrained(tmp_path / "model")
    assert_exports(llama, tmp_path / "model", stage, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_time_grows_linearly_with_the_groups(stage, tmp_path):
    def seconds(count):
        source, out = tmp_path / f"{count}.safetensors", tmp_path / str(count)
        save_file({f"{index}.weight": torch.ones(2) for index in range(count)}, source)
        began = time.process_time()
        checkpoint.export_deepspeed(source, out, 1, stage, groups=[[f"{index}.weight"] for index in range(count)])
        checkpoint.import_deepspeed(out, out / "ours")
        return time.process_time() - began

    seconds(1)
    assert seconds(4000) < 16 * seconds(500)


def test_masters_in_one_flat_vector_are_named_by_the_offsets_of_their_weights():
    """With FusedAdam a group's 16-bit weights are views of one vector, in the order of its flat master."""
    flat, master = torch.ones(6, dtype=torch.bfloat16), 1 + torch.arange(6.0) / 10_000
    weights = {"frozen": flat[:4].clone(), "a": flat[4:], "b": flat[2:4], "c": flat[:2]}
    matcher = Matcher(weights)
    masters = list(matcher.cut(0, master, is_flat=True))
    matcher.name([masters], known=None)
    assert [(each.name, each.start) for each in masters] == [("c", 0), ("b", 2), ("a", 4)]
