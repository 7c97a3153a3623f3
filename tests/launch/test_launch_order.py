"""NCCL reads its launch order once, so every way into a job sets it before anything runs."""

import os
import sys

import pytest
import torch

import dsbackend
from tests.support.commands import DSBACKEND, run_command

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
CASES = [(None, None, "1"), ("", None, "1"), ("0", None, "0"), (None, "7.0", None)]


@pytest.mark.parametrize("command", [["exec"], ["run", "--no_python", "--no_local_rank"]], ids=["exec", "run"])
@pytest.mark.parametrize(("given", "hip", "expected"), [CASES[0], *CASES[2:]])
def test_the_commands_set_it_without_importing_torch(tmp_path, command, given, hip, expected):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise AssertionError('imported')")
    (tmp_path / "torch/version.py").write_text(f"hip = {hip!r}")
    show = ["sh", "-c", f"echo ${{{VARIABLE}:-None}}"]
    result = run_command([*DSBACKEND, *command, *show], tmp_path, PYTHONPATH=tmp_path, **{VARIABLE: given})
    assert result == (0, f"{expected}\n")


@pytest.mark.parametrize("function", ["install", "init_distributed"])
@pytest.mark.parametrize(("given", "hip", "expected"), CASES)
def test_the_functions_set_it_even_if_there_is_a_process_group(monkeypatch, function, given, hip, expected):
    monkeypatch.setattr(os, "environ", {} if given is None else {VARIABLE: given})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr("dsbackend.distributed.startup.watch_for_hangs", lambda: None)
    getattr(dsbackend, function)()
    assert os.environ.get(VARIABLE) == expected
