"""The interpreter accepts code that the compiler does not, so every Triton kernel is also built for A100 and H100."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dsbackend_kernels


@pytest.mark.parametrize("options", [[], pytest.param(["--all"], marks=pytest.mark.slow)], ids=["bf16", "all"])
def test_every_kernel_compiles_for_sm_80_and_sm_90(options, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", *options]
    root = Path(__file__).parents[2]
    run = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stderr[-4000:]

    sources = "".join(path.read_text() for path in Path(dsbackend_kernels.__file__).parent.glob("*/gpu.py"))
    expected = {
        f"{name} {sm}" for name in re.findall(r"^def (_\w+_kernel)\(", sources, re.MULTILINE) for sm in (80, 90)
    }
    assert set(run.stdout.splitlines()) == expected
