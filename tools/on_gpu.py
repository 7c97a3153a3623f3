"""Starts `make gpu-test` or `make gpu-bench`: `python3 -m tools.on_gpu MODULE ARGUMENTS`.

Where this Python has torch and there is a kit for it, the module runs on the two, with no network. Otherwise it runs
in .venv. Nothing is installed into this Python.
"""

import os
import platform
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from tools import gpu_kit, setup_venv
from tools.environment import OTHER_ENVIRONMENTS, Environment, built_kernels, kernels_are_stale, say

BUILD_SECONDS = 150


def from_kit(name: str, wheels: list[Path]) -> Environment:
    """Made anew each time, since the checkout may have come from another machine."""
    environment = Environment(OTHER_ENVIRONMENTS / name)
    environment.create(with_pip=False)
    (pip,) = (wheel for wheel in wheels if wheel.name.startswith("pip-"))
    environment.pip_install("--no-index", "--no-deps", "--no-compile", *map(str, wheels), pip=pip)
    environment.use_checkout()
    environment.borrow("outer-packages", [Path(folder) for folder in sys.path[1:] if os.path.isdir(folder)])
    if not built_kernels() or kernels_are_stale():
        say("Building the C++ kernels")
        try:
            environment.build_kernels(timeout=BUILD_SECONDS)
        except subprocess.SubprocessError as error:
            say(f"Going on without them: {error}")
    return environment


def main() -> None:
    module, *arguments = sys.argv[1:]
    python_version = ".".join(platform.python_version_tuple()[:2])
    wheels, has_torch = gpu_kit.wheels_for(python_version), find_spec("torch") is not None
    if wheels and has_torch:
        start = time.monotonic()
        environment = from_kit(module, wheels)
        arguments += ["--spent", str(time.monotonic() - start)]
    elif gpu_kit.KIT.exists() and not setup_venv.VENV.python.exists():
        sys.exit(
            f"The kit does not fit {sys.executable}, which is Python {python_version} "
            f"{'with' if has_torch else 'without'} torch. Name another with `make PYTHON=...`, gather the kit again "
            f'with `make gpu-kit ARGS="--python-version X.Y"`, or delete {gpu_kit.KIT} to install from the network.'
        )
    else:
        setup_venv.set_up("dev")
        environment = setup_venv.VENV
    os.execve(environment.python, [str(environment.python), "-m", module, *arguments], environment.variables())


if __name__ == "__main__":
    main()
