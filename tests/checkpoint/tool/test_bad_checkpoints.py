"""The tool vouches for no bad checkpoint and makes none: weights that are empty, absurd, absent or being replaced."""

import itertools
import json
import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from xxhash import xxh3_64_hexdigest

from dsbackend import checkpoint
from dsbackend.checkpoint.format import manifest, previous
from dsbackend.checkpoint.format.contents import Record
from dsbackend.checkpoint.zero_to_fp32 import (
    convert_zero_checkpoint_to_fp32_state_dict,
    get_fp32_state_dict_from_zero_checkpoint,
)
from dsbackend.errors import CheckpointError

HUGE = [2**40, 2**10]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.fixture(autouse=True)
def without_fsync():
    with mock.patch("os.fsync"):
        yield


def save_model(folder, value=1.0, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({f"{index}.weight": torch.full((4, 2), value) for index in range(3)}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"model_type": "toy", **config}))
    return folder


def problems(path):
    try:
        return " ".join(checkpoint.verify(path)["problems"])
    except CheckpointError as error:
        return str(error)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"])
@pytest.mark.parametrize("whole", [{}, {"norm.weight": torch.ones(4), "norm.bias": torch.ones(4)}])
def test_a_stage_3_model_that_was_not_gathered_is_refused(name, whole, tmp_path):
    (torch.save if name.endswith(".bin") else save_file)({"a.weight": torch.empty(0), **whole}, tmp_path / name)
    assert "empty tensors in place of 'a.weight'" in problems(tmp_path)
    with pytest.raises(CheckpointError, match="stage 3"):
        checkpoint.merge(tmp_path, tmp_path / "out")


def test_a_pruned_layer_is_no_fault(tmp_path):
    tensors = {"a.weight": torch.empty(0, 4), "a.bias": torch.empty(0), "b.weight": torch.ones(2)}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert not problems(tmp_path)
    torch.testing.assert_close(load_file(checkpoint.merge(tmp_path, tmp_path / "out")[0]), tensors)


@pytest.mark.parametrize(
    ("lost", "cause"), [("latest", "latest is missing"), ("*/manifest.json", "manifest.json is missing")]
)
def test_readers_do_not_fall_back_on_the_weights_beside_a_tag(lost, cause, tmp_path):
    checkpoint.split(save_model(tmp_path / "start"), save_model(tmp_path / "saved", 2.0), 2)
    next((tmp_path / "saved").glob(lost)).unlink()
    for read in (checkpoint.inspect, checkpoint.verify, get_fp32_state_dict_from_zero_checkpoint):
        with pytest.raises(CheckpointError, match=f"{cause}.*name .*model.safetensors"):
            read(tmp_path / "saved")
    assert not problems(tmp_path / "saved/model.safetensors")


def test_the_copy_that_a_background_save_kept_is_read_only_by_its_own_tag(tmp_path):
    older = checkpoint.split(save_model(tmp_path / "start"), tmp_path / "older", 1)
    newer = save_model(tmp_path / "newer", 2.0)
    (newer / "data_position").write_text("of the newer step")
    (newer / "global_step5").mkdir()
    previous.keep([older], newer, "global_step5")

    assert "did not finish" in problems(newer)
    checkpoint.split(newer, tmp_path / "out", 2, tag=older.name)
    assert get_fp32_state_dict_from_zero_checkpoint(tmp_path / "out")["0.weight"][0, 0] == 1
    assert not (tmp_path / "out/data_position").exists()


def test_export_refuses_optimizer_state_that_it_would_lose(tmp_path):
    path = checkpoint.split(save_model(tmp_path), tmp_path / "saved", 1) / manifest.NAME
    opened = manifest.read(path)
    opened.records["optimizer-0"] = Record(opened.tensors["0.weight"].best)
    path.write_bytes(manifest.dumps(opened))
    with pytest.raises(CheckpointError, match="state of its own"):
        checkpoint.export_deepspeed(path, tmp_path / "out", 1, 0)


@pytest.mark.parametrize(
    "file",
    [
        *("ours/latest", "ours/*/manifest.json", "ours/*/shard-00000-*", "theirs/*/*model_states.pt"),
        *("theirs/*/*1_mp_rank_00_optim_states.pt", "shards/*-00002-*", "shards/*.index.json", "start/tokenizer.model"),
    ],
)
def test_a_git_lfs_pointer_is_called_by_its_name(file, tmp_path):
    start = save_model(tmp_path / "start")
    (start / "tokenizer.model").touch()
    checkpoint.split(start, tmp_path / "ours", 2)
    checkpoint.export_deepspeed(start, tmp_path / "theirs", 2, 2)
    checkpoint.merge(start, tmp_path / "shards", max_shard_size=32)
    (path := next(tmp_path.glob(file))).write_text(POINTER)
    assert f"{path} is a git-lfs pointer" in problems(tmp_path / file.partition("/")[0])


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("tensors", "0.weight", "shape"), HUGE),
        (("tensors", "0.weight", "shape"), [-4, 2]),
        (("tensors", "0.weight", "elementwise", "weight", "pieces", 0, 3), HUGE),
        (("tensors", "0.weight", "elementwise", "weight", "pieces", 0, 1), 2**70),
        (("tensors", "0.weight", "elementwise", "weight", "pieces", 0, 0), 99),
        (("tensors", "0.weight", "elementwise", "weight", "dtype"), "float7"),
        (("files", 0, 1), 2**60),
        (("files", 0, 2), 2**45),
    ],
)
def test_a_manifest_that_its_files_cannot_hold_is_refused(keys, value, tmp_path):
    path = checkpoint.split(save_model(tmp_path), tmp_path / "saved", 2) / "manifest.json"
    entry = content = json.loads(path.read_text())
    for key in keys[:-1]:
        entry = entry[key]
    entry[keys[-1]] = value
    del content["checksum"]
    text = json.dumps(content, separators=(",", ":"))
    path.write_text(json.dumps(content | {"checksum": xxh3_64_hexdigest(text.encode())}))

    assert problems(path)
    with pytest.raises(CheckpointError):
        checkpoint.merge(path, tmp_path / "out")
    with pytest.raises(CheckpointError):
        checkpoint.split(path, tmp_path / "out", 2)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content["param_shapes"][0].update({"0.weight": torch.Size(HUGE)}),
        lambda content: content["module"].update({"0.weight": torch.zeros(1, 1).expand(HUGE)}),
        lambda content: content.update(dp_world_size=2**40),
        lambda content: content.update(num_experts=[2**40]),
    ],
)
def test_a_size_that_deepspeeds_files_cannot_hold_is_refused(stage, edit, tmp_path):
    tag = checkpoint.export_deepspeed(save_model(tmp_path), tmp_path / "saved", 2, stage)
    for path in tag.glob("*model_states.pt"):
        edit(content := torch.load(path, weights_only=True))
        torch.save(content, path)
    with pytest.raises(CheckpointError, match=tag.name):
        checkpoint.inspect(tag)


def test_weights_that_change_under_a_reader_are_not_mixed(tmp_path):
    lazy = get_fp32_state_dict_from_zero_checkpoint(save_model(tmp_path), lazy_mode=True)
    lazy["0.weight"].contiguous()
    path = tmp_path / "model.safetensors"
    path.write_bytes((save_model(tmp_path / "new", 2.0) / path.name).read_bytes())
    os.utime(path, (0, 1))  # A fast rewrite may get the same time.
    with pytest.raises(CheckpointError, match="changed"):
        lazy["1.weight"].contiguous()


def found_in(folder):
    """The weights' values and the config's mark, looked up as from_pretrained does."""
    files = ["model.safetensors"]
    if not (folder / files[0]).is_file():
        files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    tensors = {name: tensor for file in files for name, tensor in load_file(folder / file).items()}
    return [
        *(tensor[0, 0].item() for tensor in tensors.values()),
        json.loads((folder / "config.json").read_text())["v"],
    ]


def merge_and_stop(source, out, size, moment, number):
    """Send itself a signal just before the rename with this count."""
    count = itertools.count()

    def stopping(rename):
        return lambda *paths: (next(count) == moment and os.kill(os.getpid(), number), rename(*paths))

    signal.signal(signal.SIGINT, lambda *_: os._exit(9))
    with (
        mock.patch("dsbackend.checkpoint.format.storage.can_rewrite"),  # Its trial renames are not the swap's.
        mock.patch("os.replace", stopping(os.replace)),
        mock.patch("os.rename", stopping(os.rename)),
    ):
        checkpoint.merge(source, out, max_shard_size=size, overwrite=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("before", "after", "number"),
    [(32, 32, signal.SIGKILL), (64, 999, signal.SIGKILL), (999, 64, signal.SIGKILL), (64, 32, signal.SIGINT)],
)
def test_a_merge_that_is_stopped_at_any_moment_leaves_one_whole_model(before, after, number, tmp_path):
    old, new, out = save_model(tmp_path / "old", 1.0, v=1), save_model(tmp_path / "new", 2.0, v=2), tmp_path / "out"
    seen = set()
    for moment in itertools.count():
        checkpoint.merge(old, out, max_shard_size=before, overwrite=True)  # Over what the last one has left.
        assert not any(path.is_symlink() for path in out.iterdir())
        process = multiprocessing.get_context("fork").Process(
            target=merge_and_stop, args=(new, out, after, moment, number)
        )
        process.start()
        process.join(30)
        assert found_in(out) in ([1] * 4, [2] * 4)
        if process.exitcode == 0:
            break
        assert process.exitcode in (9, -9)
        assert number == signal.SIGKILL or not any(path.is_symlink() for path in out.iterdir())
        seen.add(found_in(out)[0])
    assert seen == ({1, 2} if number == signal.SIGKILL else {2})


def test_merge_replaces_a_model_on_a_file_system_without_links(tmp_path):
    checkpoint.merge(save_model(tmp_path / "old", 1.0, v=1), tmp_path / "out", max_shard_size=32)
    with mock.patch("os.link", side_effect=PermissionError):
        checkpoint.merge(save_model(tmp_path / "new", 2.0, v=2), tmp_path / "out", overwrite=True)
    assert found_in(tmp_path / "out") == [2] * 4
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]


def test_the_config_follows_the_weights(tmp_path):
    source = save_model(tmp_path / "a", torch_dtype="float16", text_config={"model_type": "text", "dtype": "float16"})
    config = tmp_path / "out/config.json"
    for given, written in ((None, "float32"), ("bf16", "bfloat16")):
        checkpoint.merge(source, config.parent, dtype=given, overwrite=True)
        found = json.loads(config.read_text())
        assert [found["dtype"], found["torch_dtype"], found["text_config"]["dtype"]] == [written] * 3

    checkpoint.merge(save_model(tmp_path / "b"), config.parent, overwrite=True)
    assert not config.exists()
    config.write_text(json.dumps({"model_type": "mine"}))
    checkpoint.merge(tmp_path / "b", config.parent, dtype="fp16", overwrite=True)
    assert json.loads(config.read_text()) == {"model_type": "mine", "dtype": "float16"}
    convert_zero_checkpoint_to_fp32_state_dict(source, config.parent, safe_serialization=True)
    assert json.loads(config.read_text())["model_type"] == "mine"


def save_adapter(folder, changes=(), **config):
    tensors = {"q.lora_A.weight": torch.ones(2, 8), "q.lora_B.weight": torch.ones(8, 2)} | dict(changes)
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | config))


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({"q.lora_B.weight": None}, {}, "missing 'q.lora_B.weight'"),
        ({"q.lora_B.weight": None, "q.lora_A.weight": None}, {}, "holds no weights"),
        ({"q.lora_B.weight": torch.ones(8)}, {}, "shards"),
        ({}, {"r": 4}, "another adapter"),
    ],
)
def test_verify_checks_an_adapter_alone_and_beside_a_tag(changes, config, cause, tmp_path):
    checkpoint.split(save_model(tmp_path / "start"), tmp_path / "saved", 1)
    for home, folder in (("alone", "alone"), ("saved", "saved/reward")):
        (tmp_path / folder).mkdir()
        save_adapter(tmp_path / folder)
        assert not problems(tmp_path / home)
        save_adapter(tmp_path / folder, changes, **config)
        assert cause in problems(tmp_path / home)


def test_conversions_carry_a_programs_files_but_no_other_tag(tmp_path):
    tag = checkpoint.split(save_model(tmp_path / "start"), tmp_path / "saved", 2)
    checkpoint.export_deepspeed(tag, tmp_path / "other", 1, 1).rename(tag.with_name("older"))
    mine = {"random_states_0.pkl": "beside", f"{tag.name}/ema.pt": "inside", f"{tag.name}/data/position": "below"}
    for name, text in mine.items():
        (tag.parent / name).parent.mkdir(exist_ok=True)
        (tag.parent / name).write_text(text)

    checkpoint.export_deepspeed(tag.parent, tmp_path / "a", 2, 2)
    checkpoint.import_deepspeed(tmp_path / "a", tmp_path / "b")
    checkpoint.split(tmp_path / "b", tmp_path / "c", 1)

    assert {name: (tmp_path / "c" / name).read_text() for name in mine} == mine
    assert sorted(os.listdir(tmp_path / "c")) == [tag.name, "latest", "random_states_0.pkl", "zero_to_fp32.py"]
    assert len(os.listdir(tmp_path / "c" / tag.name)) == 4 + len(list((tmp_path / "c" / tag.name).glob("*-*.pt")))
    assert len(list((tmp_path / "c" / tag.name).glob("shard-*"))) == 1
