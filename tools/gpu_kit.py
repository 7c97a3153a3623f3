"""The wheels that a GPU machine with no network lacks: `make gpu-kit` gathers them in .gpu-kit/.

That machine has torch, Triton, transformers and pytest, with whatever those need.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.environment import REQUIREMENTS, ROOT, dependencies, say

KIT = ROOT / ".gpu-kit"
MAX_MIB = 50

ON_THE_MACHINE = {"torch", "numpy", "safetensors", "tqdm"}
# pip would fetch torch or pytest with these, so what else they need is named here too.
WITHOUT_DEPENDENCIES = [
    *("pip", "setuptools"),
    *("pytest-xdist", "execnet", "pytest-timeout"),
    *("accelerate", "peft", "torchao"),
    *("lightning", "lightning-utilities", "torchmetrics"),
    *("einops", "msgpack", "ninja", "py-cpuinfo"),  # For DeepSpeed.
]


def wheels_for(python_version: str) -> list[Path]:
    return sorted((KIT / f"python{python_version}").glob("*.whl"))


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--constraint", str(REQUIREMENTS)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n[setup] This failed: pip {' '.join(arguments)}")


def _download(folder: Path, python_version: str, processor: str) -> None:
    # pip matches these tags exactly. glibc 2.28 is what torch's own wheels need.
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    download = ["download", "--dest", str(folder), "--only-binary=:all:", "--python-version", python_version]
    download += [f"--platform={system}_{processor}" for system in systems]
    _pip(
        *download, "hypothesis", *(line for line in dependencies() if re.split("[<=>]", line)[0] not in ON_THE_MACHINE)
    )
    _pip(*download, "--no-deps", *WITHOUT_DEPENDENCIES)
    # DeepSpeed comes as source. Its wheel is pure Python, and compiles its ops on the machine that uses them.
    _pip("wheel", "--wheel-dir", str(folder), "--no-deps", "deepspeed")
    for wheel in folder.iterdir():
        if wheel.name.partition("-")[0] in ON_THE_MACHINE:
            wheel.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the GPU machine's (default: %(default)s)")
    parser.add_argument("--processor", choices=["x86_64", "aarch64"], default="x86_64", help="the GPU machine's")
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", options.python_version):
        parser.error(f"--python-version is {options.python_version!r}. It should look like 3.12.")

    with tempfile.TemporaryDirectory() as scratch:  # A failed download leaves the last kit whole.
        wheels = Path(scratch, "wheels")
        _download(wheels, options.python_version, options.processor)
        sizes = [wheel.stat().st_size / 2**20 for wheel in wheels.iterdir()]
        if sum(sizes) >= MAX_MIB:
            sys.exit(f"The wheels take {sum(sizes):.0f} MiB, and the kit must stay under {MAX_MIB}.")
        shutil.rmtree(KIT, ignore_errors=True)
        shutil.copytree(wheels, KIT / f"python{options.python_version}")
    say(f"{len(sizes)} wheels, {sum(sizes):.0f} MiB. Copy this checkout with {KIT.name}/ to the GPU machine.")


if __name__ == "__main__":
    main()
