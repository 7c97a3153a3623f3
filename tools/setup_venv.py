"""Prepares .venv: `python3 -m tools.setup_venv demo` for the demo, `dev` for tests, checks and benchmarks.

It installs only what is missing, and returns at once when nothing has changed since the last time.
"""

import argparse
import compileall
from importlib import metadata
from pathlib import Path

from tools.environment import (
    ROOT,
    Environment,
    dependencies,
    development_requirements,
    is_supported,
    kernels_are_stale,
    say,
)

VENV = Environment(ROOT / ".venv")
TESTED_TORCH = "2.13.0"


def create_venv() -> None:
    VENV.create()
    outer_torch = next(iter(metadata.distributions(name="torch")), None)
    if outer_torch and is_supported(outer_torch.version):
        say(f"Using this Python's torch {outer_torch.version}")
        VENV.borrow("outer-packages", [Path(str(outer_torch.locate_file("")))])


def install_dsbackend() -> None:
    if not (VENV.folder / "bin" / "dsbackend").exists():
        say("Installing dsbackend and building its kernels")
        VENV.pip_install("--no-deps", "--no-build-isolation", "--editable", ".")
    elif kernels_are_stale():
        say("Building the kernels again, because their C++ has changed")
        VENV.build_kernels()


def write_bytecode() -> None:
    """Under PYTHONDONTWRITEBYTECODE, every rank and command would otherwise compile the checkout anew."""
    for folder in ("dsbackend", "kernels", "compat", "tests/support"):
        compileall.compile_dir(ROOT / folder, quiet=2)


def set_up(profile: str) -> None:
    if not VENV.python.exists():
        create_venv()
    extras = development_requirements() if profile == "dev" else ["setuptools", "transformers", "accelerate"]
    VENV.install_packages(profile, [*dependencies(), *extras], TESTED_TORCH)
    install_dsbackend()
    write_bytecode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", choices=["demo", "dev"])
    set_up(parser.parse_args().profile)


if __name__ == "__main__":
    main()
