"""Hostfiles, filters and `.deepspeed_env`, and the refusals that come before anything starts."""

import os
import socket

import pytest
import torch
from click.testing import CliRunner

from dsbackend.cli import main
from dsbackend.errors import ConfigError
from dsbackend.launch.devices import devices_for, inherit_devices, this_machine
from dsbackend.launch.resources import Node, is_this_machine, read_core_list, read_hostfile, select
from dsbackend.launch.variables import for_other_machines, read_environment_file

CLUSTER = [Node("a", ("0", "1", "2", "3")), Node("b", ("0", "1"))]


def brief(nodes):
    return " ".join(f"{name}:{','.join(slots)}" for name, slots, _ in nodes)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# ours\r\n a\tslots=4 max_slots=8\r\n\r\nb slots = 2# old\r\n",
        "a slots=4\rb slots=2",
        "# ours\u2028a\xa0slots=4\u2028b Slots=2\u200b",
        "\ufeffa slots=4\n\ufeffb slots=2\n",
    ],
    ids=["windows", "old_mac", "pasted", "joined"],
)
def test_a_hostfile_as_people_save_it(tmp_path, text):
    path = tmp_path / "hosts"
    path.write_bytes(text.encode())
    assert read_hostfile(path) == CLUSTER


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a slots=1\nb\n", "line 2: 'b' is not of the form"),
        (b"-x slots=1", "line 1"),
        (b"a slots=1 b slots=1", "a line of its own"),
        (b"a slots=1 max_slots=2b slots=1", "a line of its own"),
        (b"a slots=1 \\nb slots=1", "a line of its own"),
        (b"a slots=1 b", "a line of its own"),
        (b"a,b slots=1", "a line of its own"),
        (b"node[1-2] slots=1", "a line of its own"),
        (b"a slots=1\na slots=2", "a is listed twice"),
        (b"# nothing\n", "lists no slots"),
        (b"a slots=999999999", "limit of 1024"),
        ("a slots=1".encode("utf-16"), "not UTF-8"),
        (b"#" * 2**21, "limit of 1 MiB"),
    ],
    ids=range(13),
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


def devices_given(monkeypatch, visible, slots, flags):
    """On a machine with the `visible` devices, from a hostfile with so many `slots` or from none."""
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible.split(",")))
    listed = Node("localhost", tuple(map(str, range(slots or 0))))
    (node,) = select([listed if slots else this_machine(flags.get("include", ""), flags.get("num_gpus"))], **flags)
    return ",".join(devices_for(node))


@pytest.mark.parametrize(
    ("visible", "slots", "flags", "expected"),
    [
        ("5,2,7", None, {}, "5,2,7"),
        ("5, 2, 7", None, {"num_gpus": 2}, "5,2"),
        ("5,2,7", None, {"include": "localhost"}, "5,2,7"),
        ("5,2,7", None, {"include": "localhost:2,7"}, "2,7"),
        ("1,2,3", None, {"exclude": "localhost:1"}, "2,3"),
        ("2,3", 2, {}, "2,3"),
        ("2,3", 8, {"num_gpus": 2}, "2,3"),
        ("1,0,3", 8, {"include": "localhost:0,3"}, "0,3"),
        ("GPU-a,MIG-b", None, {}, "GPU-a,MIG-b"),
        ("GPU-a,GPU-b", None, {"exclude": "localhost:0"}, "GPU-b"),
        ("NoDevFiles", 2, {}, ""),
    ],
)
def test_ranks_stay_on_the_devices_that_are_granted(monkeypatch, visible, slots, flags, expected):
    assert devices_given(monkeypatch, visible, slots, flags) == expected


@pytest.mark.parametrize(
    ("visible", "slots", "flags"),
    [
        ("2,3", None, {"include": "localhost:0,1"}),
        ("2,3", None, {"exclude": "localhost:0"}),
        ("2,3", None, {"num_gpus": 3}),
        ("2,3", 4, {}),
        ("2,3", 2, {"num_gpus": 3}),
        ("2,3", 4, {"exclude": "localhost:0"}),
        ("2,-1,3", 2, {}),
        ("GPU-a", 4, {"include": "localhost:1"}),
    ],
)
def test_a_device_that_is_not_granted_is_refused(monkeypatch, visible, slots, flags):
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        devices_given(monkeypatch, visible, slots, flags)


@pytest.mark.parametrize(
    ("is_same_machine", "launching", "own", "expected"),
    [
        (True, "GPU-a", "0", "GPU-a"),
        (False, "2,3", None, "2,3"),
        (False, "2,3", "4", "4"),
        (False, "GPU-a", None, None),
    ],
)
def test_a_host_over_ssh_keeps_to_its_grant(monkeypatch, is_same_machine, launching, own, expected):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": own} if own else {})
    inherit_devices(socket.gethostname() if is_same_machine else "another", launching)
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == expected


def test_this_machine_is_known_by_its_names_and_addresses():
    assert all(map(is_this_machine, ["localhost", socket.gethostname().upper(), "127.0.1.1", "::1"]))
    assert not is_this_machine("192.0.2.1")


def test_tritons_variables_travel(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "TRITON_CACHE_DIR": "/scratch", "OTHER": "1"})
    assert for_other_machines() == {"TRITON_CACHE_DIR": "/scratch", "PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize(("task", "flags"), [(0, "--num_gpus 2"), (1, "--num_gpus 2"), (1, "-H hosts")])
def test_tasks_of_srun_do_not_each_launch_a_job(tmp_path, monkeypatch, task, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("a slots=4\nb slots=2\n")
    srun = {"SLURM_PROCID": str(task), "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2", "DS_ACCELERATOR": "cpu"}
    result = CliRunner().invoke(main, ["run", *flags.split(), "train.py"], env={**srun, "PATH": ""})
    assert f"task {task} of 2 that srun started" in result.output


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
        ("-H hosts --node_rank 1", "Add --no_ssh"),
        ("-H ~/hosts -i c", "the hosts are: a, b"),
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
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "hosts").write_text("a slots=4\nb slots=2\n")
    result = CliRunner().invoke(main, ["run", *flags.split(), "train.py"])
    assert result.exit_code == 1
    assert message in result.output
