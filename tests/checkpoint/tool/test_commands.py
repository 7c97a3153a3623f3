"""The conversion tool on our format and on plain weights. The oracle is the safetensors library."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dsbackend import checkpoint
from dsbackend.checkpoint import zero_to_fp32
from dsbackend.checkpoint.format import boxes, manifest
from dsbackend.checkpoint.tool import merging
from dsbackend.cli.checkpoint import checkpoint as tool
from dsbackend.errors import CheckpointError
from dsbackend.sharding.layout import Box

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.uint8]
NAMES = ["embed_tokens.weight", "h.0.q_proj.weight", "h.0.o_proj.weight", "h.1.experts.0.w", "h.1.experts.1.w", "é/[x]"]


def raw(tensors):
    return {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for name, t in tensors.items()}


def read_all(paths):
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def invoke(*arguments):
    return CliRunner().invoke(tool, [str(argument) for argument in arguments])


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(0)
    tensors = {f"h.{index}.weight": torch.randn(33, 17) for index in range(3)} | {"count": torch.tensor(2**40)}
    save_file(tensors, tmp_path / "model.safetensors")
    return tensors


@pytest.fixture
def saved(weights, tmp_path):
    return checkpoint.split(tmp_path / "model.safetensors", tmp_path / "saved", world_size=2)


@st.composite
def state_dicts(draw):
    """Any bits, so NaNs of every kind too."""
    tensors = {"norm": torch.ones(1)}  # A model must not be all empty, and no weight may have the shape [0].
    for name in NAMES:
        sizes = st.lists(st.integers(0, 6), max_size=3).filter(lambda sizes: sizes != [0])
        shape, dtype = torch.Size(draw(sizes)), draw(st.sampled_from(DTYPES))
        generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
        bits = torch.randint(256, (shape.numel() + 1, dtype.itemsize), generator=generator, dtype=torch.uint8)
        tensors[name] = bits.view(dtype)[1:].reshape(shape).clone()
    return tensors


splits = st.fixed_dictionaries(
    {"data": st.integers(1, 3), "stage": st.integers(0, 3)} | {key: st.integers(1, 2) for key in ("tp", "pp", "ep")}
)


@settings(max_examples=40)
@given(state_dicts(), st.lists(splits | st.integers(1, 2000), min_size=1, max_size=4), st.integers(8, 200))
def test_any_chain_of_splits_and_merges_is_lossless(tensors, chain, piece_bytes):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(boxes, "MAX_PIECE_BYTES", piece_bytes),
        mock.patch("os.fsync"),
    ):
        source = Path(folder, "start.safetensors")
        save_file(tensors, source)
        for index, link in enumerate(chain):
            out = Path(folder, str(index))
            if isinstance(link, int):
                checkpoint.merge(source, out, max_shard_size=link)
            else:
                degrees = {key: link[key] for key in ("tp", "pp", "ep")}
                world = link["data"] * link["tp"] * link["pp"] * link["ep"]
                checkpoint.split(source, out, world, link["stage"], **degrees)
            assert checkpoint.verify(out)["ok"]
            source = out
        assert raw(read_all(checkpoint.merge(source, Path(folder, "end")))) == raw(tensors)


@given(st.data())
def test_taking_a_box_loses_and_repeats_nothing(data):
    def box():
        return Box(*(tuple(data.draw(st.integers(low, 4)) for _ in range(3)) for low in (0, 1)))

    wanted, offered = box(), box()
    counts, expected = torch.zeros(2, 8, 8, 8), torch.zeros(2, 8, 8, 8)
    for side, parts in enumerate(boxes.take([wanted], offered)):
        for part in parts:
            counts[side][part.slices()] += 1
    expected[1][wanted.slices()] = 1
    expected[0][offered.slices()] = expected[1][offered.slices()]
    expected[1] -= expected[0]
    assert torch.equal(counts, expected)


def test_shards_can_be_read_with_the_manifest_and_the_safetensors_library_alone(weights, saved):
    listing = json.loads((saved / "manifest.json").read_text())
    rebuilt = torch.zeros(33, 17)
    for file, _, offsets, sizes, _ in listing["tensors"]["h.1.weight"]["elementwise"]["weight"]["pieces"]:
        spans = ",".join(f"{start}:{start + size}" for start, size in zip(offsets, sizes, strict=True))
        with safe_open(saved / listing["files"][file][0], "pt") as shard:
            rebuilt[Box(offsets, sizes).slices()] = shard.get_tensor(f"h.1.weight/weight[{spans}]")
    assert torch.equal(rebuilt, weights["h.1.weight"])


@pytest.mark.parametrize("dtype", ["bf16", "float16", torch.float64])
def test_merge_rounds_as_torch_does_and_leaves_integers_alone(weights, saved, dtype, tmp_path):
    merged = read_all(checkpoint.merge(saved, tmp_path / "out.safetensors", dtype=dtype))
    target = {"bf16": torch.bfloat16, "float16": torch.float16}.get(dtype, dtype)
    assert raw(merged) == raw({name: t.to(target) if t.is_floating_point() else t for name, t in weights.items()})


def test_merge_refuses_to_turn_weights_into_infinities(tmp_path):
    save_file({"large": torch.tensor([1e6])}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"'large'.*float16"):
        checkpoint.merge(tmp_path, tmp_path / "out", dtype="fp16")
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_merge_replaces_only_when_told_and_only_weights(weights, saved, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "tokenizer.json").write_text("mine")
    assert len(checkpoint.merge(saved, out, max_shard_size="3 kB")) == 3
    with pytest.raises(CheckpointError, match="--force"):
        checkpoint.merge(saved, out)

    assert invoke("merge", saved, out, "--force").exit_code == 0
    assert sorted(os.listdir(out)) == ["model.safetensors", "tokenizer.json"]
    with pytest.raises(CheckpointError, match="its own input"):
        checkpoint.merge(out, out, overwrite=True)


def test_a_full_disk_leaves_the_earlier_output(weights, saved, tmp_path):
    checkpoint.merge(saved, tmp_path / "out")
    with mock.patch("os.writev", side_effect=OSError(28, "No space left on device")):
        with pytest.raises(CheckpointError, match="No space left"):
            checkpoint.merge(saved, tmp_path / "out", dtype="bf16", overwrite=True)
        with pytest.raises(CheckpointError, match="No space left"):
            checkpoint.split(saved, tmp_path / "new/deep", 3)
    assert raw(read_all((tmp_path / "out").iterdir())) == raw(weights)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "out", "saved"]


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


SHARD_DAMAGE = {
    "missing": (lambda shard: shard.unlink(), "missing"),
    "truncated": (lambda shard: os.truncate(shard, 900), "cut short"),
    "data": (lambda shard: flip(shard, -9), "h.2.weight.*checksum"),
    "header": (lambda shard: flip(shard, 40), "another save"),
}


@pytest.mark.parametrize("damage", SHARD_DAMAGE)
def test_a_damaged_shard_is_named(saved, damage, tmp_path):
    harm, cause = SHARD_DAMAGE[damage]
    harm(shard := max(saved.glob("shard-*")))

    with pytest.raises(CheckpointError, match=cause) as caught:
        checkpoint.merge(saved, tmp_path / "out")
    assert shard.name in str(caught.value)
    assert not (tmp_path / "out").exists()
    result = invoke("verify", saved, "--json")
    assert result.exit_code == 1
    assert [shard.name in problem for problem in json.loads(result.stdout)["problems"]] == [True]


def test_a_shard_of_another_save_is_named_even_if_it_holds_the_same(saved, tmp_path):
    other = checkpoint.split(saved, tmp_path / "other", world_size=2)
    shutil.copy(max(other.glob("shard-*")), max(saved.glob("shard-*")))
    assert "another save" in checkpoint.verify(saved)["problems"][0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":99', "version 99.*Upgrade"),
        ('["shard-00001', '["../shard-00001', r"\.\./shard-00001.*outside its folder"),
        ('["shard-00001', '["/shard-00001', "outside its folder"),
        ("h.0.weight", "h.7.weight", "altered.*checksum"),
        ('"tensors"', '"tensor"', "altered.*'tensors'"),
        ('"records"', "", "damaged"),
        ('"format":"dsbackend"', '"format":7', "not the manifest"),
    ],
)
def test_a_bad_manifest_is_refused(saved, old, new, cause):
    path = saved / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=f"manifest.json.*{cause}"):
        checkpoint.inspect(saved)


def test_files_that_went_through_an_editor_still_load(saved):
    path = saved / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    (saved.parent / "latest").write_text(f"{saved.name}\n", encoding="utf-8-sig", newline="\r\n")
    assert checkpoint.verify(saved.parent)["ok"]


def test_paths_that_hold_no_checkpoint_get_a_way_out(saved, tmp_path):
    with pytest.raises(CheckpointError, match=r"does not exist.*'global_step0'"):
        checkpoint.inspect(saved.parent, tag="global_step9")
    with pytest.raises(CheckpointError, match="one shard"):
        checkpoint.inspect(max(saved.glob("shard-*")))
    with pytest.raises(CheckpointError, match="not DeepSpeed's"):
        checkpoint.import_deepspeed(saved, tmp_path / "out")
    (saved.parent / "latest").write_text("../elsewhere")
    with pytest.raises(CheckpointError, match="outside its folder"):
        checkpoint.inspect(saved.parent)
    (saved / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"manifest\.json is missing"):
        checkpoint.inspect(saved)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"world_size": 0}, "world_size is 0"),
        ({"world_size": 10**9}, "1 to 65536"),
        ({"world_size": 2, "stage": 4}, "zero_stage is 4"),
        ({"world_size": 3, "tp": 2}, "not a multiple"),
        ({"world_size": 4, "pp": 4}, "3 numbered blocks"),
        ({"world_size": 2, "ep": 2}, "no experts"),
    ],
)
def test_split_refuses_a_layout_that_cannot_be(saved, options, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        checkpoint.split(saved, tmp_path / "out", **options)


def test_sizes_as_people_type_them():
    assert [merging.parse_size(size) for size in ("5GB", "1.5 gib", "200M", 12, "2e9")] == [
        *(5 * 10**9, 3 << 29, 2 * 10**8, 12, 2 * 10**9)
    ]
    for size in ("0", "-1GB", "big", "1e999"):
        with pytest.raises(CheckpointError, match="not a size"):
            merging.parse_size(size)


def test_the_manifest_grows_with_the_ranks_only_where_state_is_sharded(tmp_path):
    save_file(
        {f"h.{i}.{j}.weight": torch.zeros(256, 256) for i in range(2) for j in range(4)}, tmp_path / "w.safetensors"
    )

    def count_pieces(world_size, stage):
        with mock.patch("os.fsync"):
            path = checkpoint.split(tmp_path / "w.safetensors", tmp_path / f"{world_size}-{stage}", world_size, stage)
        tensors = json.loads((path / "manifest.json").read_text())["tensors"]
        return sum(len(tensor["elementwise"]["weight"]["pieces"]) for tensor in tensors.values())

    assert count_pieces(1024, stage=0) == 8
    assert count_pieces(1024, stage=3) == 2 * 1024  # One for each block and rank, not for each tensor and rank.


def test_the_commands_do_not_import_torch(saved, tmp_path):
    commands = [["inspect", "--tensors"], ["verify"], ["merge", f"{tmp_path}/a", "--dtype", "bf16"]]
    commands.append(["split", f"{tmp_path}/b", "--world-size", "3"])
    program = (
        "import sys; from dsbackend.cli import main\n"
        f"for name, *rest in {commands}:\n"
        f"    try: main(['checkpoint', name, {str(saved)!r}, *rest])\n"
        "    except SystemExit as end: assert not end.code\n"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert "1,684 trained" in printed
    assert "is intact" in printed


@pytest.mark.parametrize("flags", [[], ["--safe_serialization"], ["--max_shard_size", "3KB"]])
def test_the_zero_to_fp32_script(weights, saved, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["zero_to_fp32.py", str(saved.parent), str(tmp_path / "out"), *flags])
    exec((saved.parent / "zero_to_fp32.py").read_text(), {"__name__": "__main__"})

    found = read_all((tmp_path / "out").glob("*.safetensors"))
    for file in (tmp_path / "out").glob("pytorch_model*.bin"):
        found |= torch.load(file)
    assert raw(found) == raw(weights)
    assert (tmp_path / "out/pytorch_model.bin.index.json").exists() == ("3KB" in flags)


def test_a_tied_head_that_format_1_did_not_name_is_merged(tmp_path):
    save_file({"model.embed_tokens.weight": torch.rand(3, 2)}, tmp_path / "model.safetensors")
    path = checkpoint.split(tmp_path, tmp_path / "saved", 2) / manifest.NAME
    opened = manifest.read(path)
    opened.job["ranks"] = {"world_size": 2, "pipeline": 2}
    opened.job["model_config"] = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    path.write_bytes(manifest.dumps(opened))
    merged = read_all(checkpoint.merge(path, tmp_path / "out"))
    assert torch.equal(merged["lm_head.weight"], merged["model.embed_tokens.weight"])


def test_loading_into_an_unrelated_model_is_not_silent(saved):
    with pytest.raises(CheckpointError, match="none of the tensors"):
        zero_to_fp32.load_state_dict_from_zero_checkpoint(torch.nn.Linear(2, 2), saved)
