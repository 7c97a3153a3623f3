"""Prepares .venv: `python3 tools/setup_venv.py demo` for the demo, `dev` for tests, checks and benchmarks.

It installs only what is missing, and returns at once when nothing has changed since the last time.
"""

import argparse
import ast
import os
import re
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
REQUIREMENTS = ROOT / "requirements-dev.txt"

OLDEST_TORCH = (2, 9)
TESTED_TORCH = "2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def say(message: str) -> None:
    print(f"[setup] {message}", flush=True)


def pip_install(*arguments: str, may_fail: bool = False) -> bool:
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode and not may_fail:
        sys.exit(f"{done.stdout}{done.stderr}\n[setup] This failed: pip install {' '.join(arguments)}")
    return done.returncode == 0


def ask_venv(code: str) -> str:
    """What the code prints in the environment; nothing if it fails. `-I` keeps the checkout itself off the path."""
    return subprocess.run([PYTHON, "-I", "-c", code], capture_output=True, text=True).stdout.strip()


def installed_version(name: str) -> str:
    return ask_venv(f"from importlib.metadata import version; print(version({name!r}))")


def is_new_enough(torch_version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", torch_version)[:2])) >= OLDEST_TORCH


def create_venv() -> None:
    say(f"Creating {VENV}")
    try:
        venv.create(VENV, with_pip=True, symlinks=True)
    except BaseException:
        shutil.rmtree(VENV, ignore_errors=True)  # Or the next run would take it for a whole one.
        raise
    outer_torch = next(iter(metadata.distributions(name="torch")), None)
    if outer_torch and is_new_enough(outer_torch.version):
        say(f"Using this Python's torch {outer_torch.version}")
        # Unlike --system-site-packages, this also works when the outer Python is itself a virtual environment.
        packages = Path(ask_venv("import sysconfig; print(sysconfig.get_path('purelib'))"))
        (packages / "outer-packages.pth").write_text(f"{outer_torch.locate_file('')}\n")


def has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def install_torch() -> None:
    if sys.platform == "linux" and not has_gpu():
        say("Installing the CPU build of torch")
        cpu_build = ("--no-deps", f"torch=={TESTED_TORCH}+cpu")
        if pip_install(*cpu_build, may_fail=True):  # From wherever pip is set to look.
            return
        if pip_install(*cpu_build, "--index-url", TORCH_CPU_INDEX, "--retries", "1", may_fail=True):
            return
        say("pip cannot reach a CPU build")
    say("Installing torch, which may be several GB")
    pip_install(f"torch=={TESTED_TORCH}")


def dependencies() -> list[str]:
    """Those in pyproject.toml, read without tomllib, which Python 3.10 lacks."""
    (listed,) = re.findall(r"^dependencies = (\[.*?^\])", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    return ast.literal_eval(listed)


def development_requirements() -> list[str]:
    return [line for text in REQUIREMENTS.read_text().splitlines() if (line := text.partition("#")[0].strip())]


def install_packages(wanted: list[str]) -> None:
    if not is_new_enough(installed_version("torch")):
        install_torch()
    keep = (f"torch=={installed_version('torch')}", "--constraint", str(REQUIREMENTS))
    deepspeed = [line for line in wanted if line.startswith("deepspeed")]
    say("Installing the packages that are missing; the first time this takes a few minutes")
    pip_install(*keep, *(line for line in wanted if line not in deepspeed))
    if deepspeed:
        pip_install(*keep, "--no-build-isolation", *deepspeed)


def install_dsbackend() -> None:
    if not (VENV / "bin" / "dsbackend").exists():
        say("Installing dsbackend and building its kernels")
        pip_install("--no-deps", "--no-build-isolation", "--editable", ".")
        return
    built = [path.stat().st_mtime for path in ROOT.glob("kernels/**/*.so")]
    sources = [path.stat().st_mtime for suffix in ("h", "cpp") for path in ROOT.glob(f"kernels/**/*.{suffix}")]
    if built and max(sources) > max(built):
        say("Building the kernels again, because their C++ has changed")
        subprocess.run([PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=ROOT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", choices=["demo", "dev"])
    profile = parser.parse_args().profile
    if sys.version_info < (3, 10):  # noqa: UP036 - it runs before anything has checked
        sys.exit(f"dsbackend needs Python 3.10 or newer, and {sys.executable} is older. Try: make PYTHON=python3.12")
    os.environ.pop("PYTHONPATH", None)  # Under the swap pip would take DeepSpeed for installed.

    if not PYTHON.exists():
        create_venv()
    extras = development_requirements() if profile == "dev" else ["setuptools", "transformers", "accelerate"]
    wanted = [*dependencies(), *extras]
    record, state = VENV / f"installed-for-{profile}.txt", "\n".join([*wanted, REQUIREMENTS.read_text()])
    if not record.exists() or record.read_text() != state:
        install_packages(wanted)
        record.write_text(state)
    install_dsbackend()


if __name__ == "__main__":
    main()
