"""The kernel tests once more, on extensions built with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
TESTS = ["optimizer_kernels", "reduction_kernels", "layer_kernels", "loss_kernels"]


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux")
def test_the_cpp_is_clean_under_asan_and_ubsan(tmp_path):
    package = tmp_path / "dsbackend_kernels"
    shutil.copytree(ROOT / "kernels/dsbackend_kernels", package, ignore=shutil.ignore_patterns("*.so"))
    build = [
        sys.executable,
        "setup.py",
        "-q",
        "build_ext",
        "--build-lib",
        tmp_path,
        "--build-temp",
        tmp_path / "objects",
    ]
    subprocess.run(build, cwd=ROOT, env=os.environ | {"CPPFLAGS": FLAGS, "LDFLAGS": FLAGS}, check=True, timeout=1800)
    extensions = list(package.glob("native/*.so"))
    assert len(extensions) > 1
    assert all(b"__asan_report" in path.read_bytes() for path in extensions)

    # Python does not load the C++ runtime, and ASan needs it there from the start to follow exceptions.
    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    environment = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(tmp_path)}
    program = (
        "import sys, pytest, dsbackend_kernels.native as native;"
        f"assert native.load() and native.__file__.startswith({str(tmp_path)!r});"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = [f"tests/kernels/test_{name}.py" for name in TESTS]
    command = [sys.executable, "-c", program, "-qxs", "-k", "not triton and not reference", *files]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=1800)
