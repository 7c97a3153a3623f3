"""Hostfiles, filters and `.deepspeed_env`, and the refusals that come before anything starts."""

import os

import pytest
import torch
from click.testing import CliRunner

from dsbackend.cli import main
from dsbackend.errors import ConfigError
from dsbackend.launch.resources import Node, read_core_list, read_hostfile, select, this_machine
from dsbackend.launch.variables import read_environment_file

CLUSTER = [Node("a", ("0", "1", "2", "3")), Node("b", ("0", "1"))]


def brief(nodes):
    return " ".join(f"{name}:{','.join(slots)}" for name, slots in nodes)


def test_a_hostfile_as_people_save_it(tmp_path):
    path = tmp_path / "hosts"
    path.write_bytes("\ufeff# ours\r\n a\tslots=4 max_slots=8\r\n\r\nb slots = 2# old\r\n".encode())
    assert read_hostfile(path) == CLUSTER


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a slots=1\nb\n", "line 2: 'b' is not of the form"),
        (b"-x slots=1", "line 1"),
        (b"a slots=1\na slots=2", "a is listed twice"),
        (b"# nothing\n", "lists no slots"),
        (b"a slots=999999999", "limit of 1024"),
        ("a slots=1".encode("utf-16"), "not UTF-8"),
        (b"#" * 2**21, "limit of 1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_hostfile_is_explained(tmp_path, content, message):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ({"include": "b@a:2,0"}, "a:0,2 b:0,1"),
        ({"include": "a:1, 3@a:0"}, "a:0,1,3"),
        ({"exclude": "a:1@b"}, "a:0,2,3"),
        ({"exclude": "b:0,1"}, "a:0,1,2,3"),
        ({"num_nodes": 1, "num_gpus": 2}, "a:0,1"),
        ({"num_gpus": 3}, "a:0,1,2 b:0,1,2"),
    ],
)
def test_flags_narrow_the_cluster(flags, left):
    assert brief(select(CLUSTER, **flags)) == left


@pytest.mark.parametrize(
    ("flags", "slots"),
    [({}, "5,2,7"), ({"num_gpus": 2}, "5,2"), ({"include": "localhost:0,6"}, "0,6")],
)
def test_visible_devices_hold_unless_a_filter_names_devices(monkeypatch, flags, slots):
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3 if "CUDA_VISIBLE_DEVICES" in os.environ else 8)
    machine = this_machine(flags.get("include", ""), "", flags.get("num_gpus"))
    assert brief(select([machine], **flags)) == f"localhost:{slots}"


def test_a_core_list():
    assert read_core_list("7, 1,3-5") == [1, 3, 4, 5, 7]


def test_an_environment_file_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv("BASE", "/opt")
    lines = [
        "\ufeffA=1",
        "",
        "# note",
        'export B = "x=y z"',
        "C=$BASE/bin",
        "D='$BASE'",
        "E=$(date); `id`",
        "F=",
        "A=2",
    ]
    (tmp_path / "env").write_bytes("\r\n".join(lines).encode())
    expected = {"A": "2", "B": "x=y z", "C": "/opt/bin", "D": "$BASE", "E": "$(date); `id`", "F": ""}
    assert read_environment_file(tmp_path / "env") == expected


def test_a_bad_environment_line_is_named_but_not_shown(tmp_path):
    (tmp_path / "env").write_text("A=1\nsecret\n")
    with pytest.raises(ConfigError, match=r"line 2, is not of the form NAME=value\.$"):
        read_environment_file(tmp_path / "env")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-H hosts -i a -e b", "cannot be combined"),
        ("-H hosts -i a --num_gpus 1", "cannot be combined"),
        ("-H hosts -i c", "the hosts are: a, b"),
        ("-H hosts -i b:2", "slot '2' of b, whose slots are 0 to 1"),
        ("-H hosts -e a@b", "leaves no slot"),
        ("-H hosts --no_ssh", "--node_rank is missing"),
        ("-H hosts --no_ssh --node_rank 2", "--node_rank is 2"),
        ("-H hosts --launcher slurm", "srun (or mpirun) dsbackend exec"),
        ("-H hosts --launcher_args=-x", "PDSH_SSH_ARGS_APPEND"),
        ("-H .", "Is a directory"),
        ("-H none --num_nodes 2", "--hostfile"),
        ("-H none --num_nodes 2 --no_ssh --node_rank 1", "needs --master_addr"),
        ("--module --no_python", "only Python can run a module"),
        ("--autotuning tune", "no --autotuning"),
        ("--bind_core_list 3-1", "'3-1'"),
        ("", "There is no script at train.py"),
    ],
)
def test_a_bad_command_gets_one_message(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    (tmp_path / "hosts").write_text("a slots=4\nb slots=2\n")
    result = CliRunner().invoke(main, ["run", *flags.split(), "train.py"])
    assert result.exit_code == 1
    assert message in result.output
