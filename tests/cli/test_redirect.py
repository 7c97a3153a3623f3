"""The import redirect, `dsbackend exec`, and the command group."""

import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from dsbackend.cli import main
from dsbackend.redirect import compat_folder, redirect_variables
from dsbackend.version import DEEPSPEED_VERSION, __version__
from tests.support.commands import DSBACKEND, run_command

EXEC = [*DSBACKEND, "exec"]
WHICH = (
    "import importlib.metadata, importlib.util, shutil; "
    "print(importlib.util.find_spec('deepspeed').origin, importlib.metadata.version('deepspeed'), shutil.which('ds'))"
)
OURS = f"{compat_folder()}/deepspeed/__init__.py {DEEPSPEED_VERSION} {compat_folder()}/bin/ds\n"


@pytest.fixture
def other_deepspeed(tmp_path):
    """A folder with another DeepSpeed in it, to put on PYTHONPATH."""
    (tmp_path / "site/deepspeed").mkdir(parents=True)
    (tmp_path / "site/deepspeed/__init__.py").touch()
    (tmp_path / "site/deepspeed-0.1.dist-info").mkdir()
    (tmp_path / "site/deepspeed-0.1.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.1\n")
    return tmp_path / "site"


def test_exec_swaps_the_package_its_metadata_and_its_commands(tmp_path, other_deepspeed):
    assert run_command([*EXEC, sys.executable, "-c", WHICH], tmp_path, PYTHONPATH=other_deepspeed) == (0, OURS)


def test_install_swaps_this_process_and_its_children(tmp_path, other_deepspeed):
    code = f"import dsbackend, subprocess, sys; dsbackend.install(); {WHICH}; sys.stdout.flush(); "
    code += f"subprocess.run([sys.executable, '-c', {WHICH!r}]); import deepspeed; dsbackend.install(); "
    code += "print(deepspeed.__dsbackend__)"
    status, output = run_command([sys.executable, "-c", code], tmp_path, PYTHONPATH=other_deepspeed)
    assert (status, output) == (0, f"{OURS}{OURS}{__version__}\n")


def test_install_after_the_real_one_is_an_error(tmp_path, other_deepspeed):
    code = "import deepspeed, dsbackend; dsbackend.install()"
    status, output = run_command([sys.executable, "-c", code], tmp_path, PYTHONPATH=other_deepspeed)
    assert status == 1
    assert f"already imported (from {other_deepspeed}" in output


def test_swapping_twice_adds_nothing_and_never_adds_the_working_directory():
    once = redirect_variables({"PATH": "/bin", "PYTHONPATH": ""})
    assert once["PYTHONPATH"] == str(compat_folder())
    assert redirect_variables(once) == once


@pytest.mark.parametrize(
    ("command", "expected_status", "text"),
    [
        (["sh", "-c", 'printf "%s|" "$@"; exit 9', "sh", "--help", "a b", "", "--"], 9, "--help|a b||--|"),
        (["sh", "-c", "kill -TERM $$"], -signal.SIGTERM, ""),
        (["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE, ""),
        (["train.py"], 127, "dsbackend exec python train.py"),
        (["/"], 126, "Permission denied"),
    ],
)
def test_exec_passes_on_arguments_status_and_signals(tmp_path, command, expected_status, text):
    status, output = run_command([*EXEC, *command], tmp_path)
    assert status == expected_status
    assert text in output


def test_help_and_exec_do_not_wait_for_torch(tmp_path):
    for arguments in (["--help"], ["run", "--help"], ["exec", "true"]):
        status, output = run_command([*DSBACKEND, *arguments], tmp_path, PYTHONPROFILEIMPORTTIME=1)
        imported = [line.split()[-1] for line in output.splitlines() if line.startswith("import time:")]
        assert status == 0
        assert "click" in imported
        assert "torch" not in imported


def test_ds_report_under_the_redirect(tmp_path, other_deepspeed):
    status, output = run_command([*EXEC, "ds_report"], tmp_path, PYTHONPATH=other_deepspeed)
    facts = {name: fact.strip() for name, _, fact in (line.partition("  ") for line in output.splitlines())}
    assert status == 0, output
    assert facts["Swap"].startswith("on")
    assert facts["Real DeepSpeed"] == "0.1"
    assert facts["dsbackend"] == f"{__version__} ({Path(sys.modules['dsbackend'].__file__).parent})"
    assert facts["CPU kernels"]


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_listed_command_loads(name):
    result = CliRunner().invoke(main, [name, "--help"])
    assert result.exit_code == 0, result.exception
    assert "Usage:" in result.output
