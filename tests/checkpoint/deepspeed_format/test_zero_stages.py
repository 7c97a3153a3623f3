"""DeepSpeed's checkpoints, read and written, with the real DeepSpeed and plain PyTorch as the oracles."""

import argparse
import json
import shutil
import subprocess
import sys
import zipfile
from fractions import Fraction

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from dsbackend import checkpoint
from dsbackend.checkpoint import zero_to_fp32
from dsbackend.checkpoint.format import records
from dsbackend.checkpoint.format.reader import Reader
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.cli.checkpoint import checkpoint as tool
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import ADAM, SLOTS, Job, Model, plain_run, run, train
from tests.support.ranks import run_on_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

CLIENT_STATE = {"epoch": 3, "notes": {"args": argparse.Namespace(lr=0.1), "best": torch.arange(3.0)}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 6}}}
slow = pytest.mark.slow


def real_run(job, steps, world=2, **options):
    return run_on_real_deepspeed(run, "deepspeed", job, steps, world=world, **options)[0]


def our_run(job, steps, world=2, **options):
    return run_on_ranks(run, "dsbackend", job, steps, world=world, **options)[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The directory that DeepSpeed saved after 2 of 4 steps in fp32 at a stage, and how that run ended."""
    runs = {}

    def at(stage):
        if stage not in runs:
            path = tmp_path_factory.mktemp(f"stage{stage}")
            runs[stage] = path, real_run(Job(stage), range(4), save=path, save_at=2, client_state=CLIENT_STATE)
        return runs[stage]

    return at


def assert_holds_plain_state(path, gain_shape=()):
    model, optimizer = plain_run(2, gain_shape)
    opened, reader = open_checkpoint(path), Reader()
    torch.testing.assert_close(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(path), model.state_dict())
    assert opened.tensors["embed.weight"].aliases == ["head.weight"]
    assert [opened.tensors[name].kind for name in ("gain", "blocks.1.weight", "order")] == [
        "trained",
        "frozen",
        "buffer",
    ]
    assert [group.settings["weight_decay"] for group in opened.groups] == [0.1, 0.0]
    for name, parameter in model.named_parameters():
        for role, expected in optimizer.state.get(parameter, {}).items():
            tensor = opened.tensors[name]
            found = tensor.scalars[role] if role in tensor.scalars else reader.read(tensor.arrays[role], name)
            torch.testing.assert_close(torch.tensor(found, dtype=torch.float32), expected)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_import_gives_the_state_of_plain_torch(saved, stage, tmp_path):
    path, _ = saved(stage)
    assert_holds_plain_state(path)
    checkpoint.import_deepspeed(path, tmp_path / "ours")
    assert_holds_plain_state(tmp_path / "ours")

    facts = checkpoint.inspect(tmp_path / "ours")
    assert (facts["format"], facts["global_steps"], facts["has_pickles"]) == ("dsbackend", 2, False)
    assert facts["layout"]["zero_stage"] == stage
    client_state = records.unpack(open_checkpoint(tmp_path / "ours"), "client-0")
    assert client_state["notes"]["args"] == CLIENT_STATE["notes"]["args"]


@pytest.mark.parametrize(("source", "target"), [(3, 0), (0, 1), (3, 2), (1, 3)])
def test_deepspeed_resumes_from_an_export_at_another_stage(saved, source, target, tmp_path):
    path, whole = saved(source)
    exported = checkpoint.export_deepspeed(path, tmp_path / "out", world_size=2, stage=target, sub_group_size=50)
    assert all(zipfile.ZipFile(file).testzip() is None for file in exported.iterdir())

    job = Job(target, seed=1, zero={"sub_group_size": 50})
    resumed = real_run(job, range(2, 4), load=tmp_path / "out")

    torch.testing.assert_close(resumed["weights"], whole["weights"])
    assert resumed["global_steps"] == 4
    assert torch.equal(resumed["client_state"]["notes"]["best"], torch.arange(3.0))


@pytest.mark.parametrize(("world", "stage"), [(1, 2), (5, 1), (7, 3)])
def test_export_and_import_are_lossless_at_any_world_size(saved, world, stage, tmp_path):
    checkpoint.export_deepspeed(saved(2)[0], tmp_path / "out", world_size=world, stage=stage)
    assert_holds_plain_state(tmp_path / "out")
    assert checkpoint.verify(tmp_path / "out")["ok"]


@pytest.mark.parametrize(
    ("precision", "stages"),
    [
        ("fp32", (3, 2, 1)),
        ("fp16", (2, 3, 3)),
        ("bf16", (0, 0, 0)),
        pytest.param("fp32", (0, 3, 0), marks=slow),
        pytest.param("bf16", (3, 1, 2), marks=slow),
        # Not fp16 at stage 0: with a torch optimizer DeepSpeed's gradients there are too small by the loss scale.
    ],
)
def test_deepspeed_to_dsbackend_and_back_continues_the_run(precision, stages, tmp_path):
    # The scale must not grow in this run: on such a step DeepSpeed unscales by the new scale, and we by the one used.
    extra = WARMUP | {"fp16": {"enabled": precision == "fp16", "initial_scale_power": 5}}
    first, middle, last = (Job(stage, precision, seed, extra=extra) for seed, stage in enumerate(stages))
    whole = real_run(first, range(9), save=tmp_path / "theirs", save_at=3, client_state={"epoch": 3})

    ours = our_run(middle, range(3, 6), load=tmp_path / "theirs", save=tmp_path / "ours", client_state={"epoch": 4})
    checkpoint.export_deepspeed(tmp_path / "ours", tmp_path / "back", world_size=2, stage=last.stage)
    back = real_run(last, range(6, 9), load=tmp_path / "back")

    # In 16 bits the stages round their gradients at different points.
    tolerance = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}[precision]
    assert ours["losses"] + back["losses"] == pytest.approx(whole["losses"][3 * SLOTS // 2 :], rel=tolerance)
    torch.testing.assert_close(back["weights"], whole["weights"], rtol=tolerance, atol=tolerance)
    assert (ours["client_state"]["epoch"], back["client_state"]["epoch"], back["global_steps"]) == (3, 4, 9)
    if precision == "fp16":
        scaler = open_checkpoint(tmp_path / "back").job["loss_scaler"]
        assert (scaler["cur_scale"], scaler["cur_iter"]) == (32, 6)


@pytest.mark.parametrize(
    "job",
    [
        Job(0, "bf16"),
        Job(2, "bf16", zero={"round_robin_gradients": True, "parameter_alignment": True}),
        Job(2, "fp16", zero={"elastic_checkpoint": True}),
        Job(1, "bf16", extra={"data_types": {"grad_accum_dtype": "fp32"}}),
        Job(3, "bf16", zero={"sub_group_size": 40}),
        pytest.param(Job(0, "bf16", extra={"optimizer": {"type": "Adam", "params": ADAM}}), marks=slow),
    ],
    ids=["unsharded", "reordered", "elastic", "bf16_optimizer", "sub_groups", "fused_adam"],
)
def test_mixed_precision_layouts_merge_to_the_trained_weights(job, tmp_path):
    trained = real_run(job, range(2), save=tmp_path / "saved")["weights"]

    merged = load_file(checkpoint.merge(tmp_path / "saved", tmp_path / "merged")[0])

    assert merged["embed.weight"].dtype == torch.float32
    torch.testing.assert_close({n: merged[n].to(t.dtype) for n, t in trained.items()}, trained, rtol=0, atol=0)
    opened = open_checkpoint(tmp_path / "saved")
    assert opened.tensors["gain"].state_roles == ["exp_avg", "exp_avg_sq"]


@slow
def test_deepspeed_resumes_from_an_export_for_its_fused_adam(tmp_path):
    job = Job(0, "bf16", extra={"optimizer": {"type": "Adam", "params": ADAM}})
    whole = real_run(job, range(4), save=tmp_path / "saved", save_at=2)
    checkpoint.export_deepspeed(tmp_path / "saved", tmp_path / "out", world_size=2, stage=0)
    assert real_run(job, range(2, 4), load=tmp_path / "out")["losses"] == whole["losses"][SLOTS:]


def convert_to_universal(source, target):
    from deepspeed.checkpoint import ds_to_universal

    if torch.distributed.get_rank() == 0:
        sys.argv[1:] = ["--input_folder", source, "--output_folder", target, "--inject_missing_state"]
        sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
        ds_to_universal.main(ds_to_universal.parse_arguments())


@pytest.mark.parametrize("stage", [2, 3])
def test_the_universal_format_is_read(stage, tmp_path):
    real_run(Job(stage, gain_shape=(1,)), range(2), save=tmp_path / "in")  # Its converter fails on 0 dimensions.
    run_on_real_deepspeed(convert_to_universal, f"{tmp_path}/in/global_step2", f"{tmp_path}/out/universal")

    assert checkpoint.inspect(tmp_path / "out")["format"] == "deepspeed-universal"
    checkpoint.import_deepspeed(tmp_path / "out", tmp_path / "ours")
    assert_holds_plain_state(tmp_path / "ours", gain_shape=(1,))


def flip(path):
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size * ("/data/" in entry.filename))
    data = bytearray(path.read_bytes())
    data[largest.header_offset + largest.file_size] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("damage", [flip, lambda path: path.unlink(), lambda path: path.write_bytes(b"PK")])
def test_a_damaged_shard_is_named_and_leaves_no_output(saved, stage, damage, tmp_path):
    shutil.copytree(saved(stage)[0], tmp_path / "in")
    damage(tmp_path / "in/global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt")

    with pytest.raises(CheckpointError, match=r"zero_pp_rank_1_mp_rank_00_optim_states\.pt"):
        checkpoint.import_deepspeed(tmp_path / "in", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_shard_of_another_step_is_named(saved, tmp_path):
    real_run(Job(2), range(1), save=tmp_path)
    shard = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(saved(2)[0] / "global_step2" / shard, tmp_path / "global_step1")
    with pytest.raises(CheckpointError, match=f"{shard}.*another save"):
        checkpoint.inspect(tmp_path)


def test_unknown_classes_are_carried_along_but_never_built_unasked(saved, tmp_path):
    shutil.copytree(saved(0)[0], tmp_path / "in")
    file = tmp_path / "in/global_step2/mp_rank_00_model_states.pt"
    torch.save(torch.load(file, weights_only=False) | {"epoch": Fraction(1, 3)}, file)

    checkpoint.import_deepspeed(tmp_path / "in", tmp_path / "ours")
    imported = open_checkpoint(tmp_path / "ours")
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction.*add_safe_globals"):
        records.unpack(imported, "client-0")
    assert records.unpack(imported, "client-0", trust=True)["epoch"] == Fraction(1, 3)

    exported = checkpoint.export_deepspeed(tmp_path / "ours", tmp_path / "back", world_size=2, stage=0)
    assert torch.load(exported / file.name, weights_only=False)["epoch"] == Fraction(1, 3)


def save_with_mixed_groups(path):
    import deepspeed

    model = Model()
    parameters = dict(model.named_parameters())
    groups = [["blocks.1.bias", "gain"], ["blocks.0.bias", "embed.weight"]]
    optimizer = torch.optim.Adam([{"params": [parameters[name] for name in group]} for group in groups])
    engine = Job(0).start(deepspeed, model, lambda _: optimizer)
    train(engine, range(1))
    engine.save_checkpoint(path)
    return groups, optimizer.state[parameters["blocks.1.bias"]]["exp_avg"]


def test_stage_0_state_that_shapes_cannot_name_is_not_guessed(tmp_path):
    groups, moment = run_on_real_deepspeed(save_with_mixed_groups, str(tmp_path / "in"))[0]
    with pytest.raises(CheckpointError, match=r"\[13\].*--groups"):
        checkpoint.import_deepspeed(tmp_path / "in", tmp_path / "out")
    assert checkpoint.merge(tmp_path / "in", tmp_path / "merged")

    (tmp_path / "groups.json").write_text(json.dumps(groups), encoding="utf-8-sig")
    arguments = ["import", f"{tmp_path}/in", f"{tmp_path}/out", "--groups", f"{tmp_path}/groups.json"]
    assert CliRunner().invoke(tool, arguments).exit_code == 0
    array = open_checkpoint(tmp_path / "out").tensors["blocks.1.bias"].arrays["exp_avg"]
    assert torch.equal(torch.tensor(Reader().read(array, "")), moment)


@slow
def test_deepspeeds_own_converter_reads_an_export(saved, tmp_path):
    checkpoint.export_deepspeed(saved(2)[0], tmp_path / "out", world_size=3, stage=3)
    script = saved(2)[0] / "zero_to_fp32.py"
    subprocess.run([sys.executable, script, tmp_path / "out", tmp_path / "fp32"], check=True, timeout=150)
    torch.testing.assert_close(torch.load(tmp_path / "fp32/pytorch_model.bin"), plain_run(2)[0].state_dict())
