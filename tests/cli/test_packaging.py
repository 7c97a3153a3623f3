"""dsbackend as users get it: installed outside the checkout, with the real DeepSpeed absent. `make test-packaging`."""

import re
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.checkout import ROOT, copy_checkout
from tests.support.commands import run_command

pytestmark = pytest.mark.slow

WITHOUT_COMPILER = {"CC": "/nonexistent/cc", "CXX": "/nonexistent/c++"}


def succeed(command, cwd, **variables):
    status, output = run_command(command, cwd, deadline=600, **variables)
    assert status == 0, output
    return output


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository that holds the working tree, less what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    copy_checkout(folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        succeed([*git, *arguments], folder)
    return folder


def install(source, folder, **variables):
    """Into a new environment that borrows this one's packages, all but DeepSpeed and dsbackend. Returns its bin/."""
    venv.create(folder / "venv", symlinks=True)
    packages = next(folder.glob("venv/lib/python*/site-packages"))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("deepspeed|dsbackend|__pycache__", package.name):
            (packages / package.name).symlink_to(package)
    programs = folder / "venv/bin"
    succeed(
        [programs / "python", "-m", "pip", "install", "--no-index", "--no-build-isolation", source], folder, **variables
    )

    exposed = "import importlib.util; print([importlib.util.find_spec(name) for name in ('deepspeed', 'compat')])"
    assert succeed([programs / "python", "-c", exposed], folder) == "[None, None]\n"
    return programs


def run_demo_script(programs, folder):
    """Offline, on its small model. Returns what `ds_report` says."""
    shutil.copytree(ROOT / "examples/trainer", folder / "example")
    variables = {"HF_HUB_OFFLINE": 1, "HF_HOME": folder / "hub", "PATH": "/usr/bin:/bin"}
    redirected = [programs / "dsbackend", "exec"]
    script = ["example/train.py", "--deepspeed", "example/ds_config.json", "--output_dir", "saved", "--max_steps", 20]
    output = succeed([*redirected, "deepspeed", "--num_gpus", 2, *script], folder, **variables)
    assert "Training a small fresh model instead" in output
    before, after = map(float, re.search(r"held-out text: (\S+) before, (\S+) after", output).groups())
    assert after < before - 0.5

    # Without the redirect: the saved model needs nothing of ours.
    assert "says: If a class defines" in succeed(
        [programs / "python", "example/generate.py", "saved"], folder, **variables
    )
    report = succeed([*redirected, "ds_report"], folder, **variables)
    assert re.search(r"Real DeepSpeed +not installed", report)
    assert str(folder / "venv") in report.splitlines()[0]
    return report


def test_a_wheel_built_from_the_sdist(repository, tmp_path):
    succeed([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository], tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if not name.startswith("dsbackend-")}
    assert top_level == {"dsbackend", "dsbackend_kernels"}
    assert re.search(r"CPU kernels +C\+\+", run_demo_script(install(wheel, tmp_path), tmp_path))


def test_a_git_url(repository, tmp_path):
    programs = install(f"git+{repository.as_uri()}", tmp_path)
    assert re.search(r"CPU kernels +C\+\+", run_demo_script(programs, tmp_path))


def test_without_a_compiler(repository, tmp_path):
    programs = install(f"git+{repository.as_uri()}", tmp_path, **WITHOUT_COMPILER)
    assert re.search(r"CPU kernels +torch reference", run_demo_script(programs, tmp_path))
