"""What `make gpu-test` and `make gpu-bench` make of failures, hangs and times."""

import argparse
import time

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu import figures_of
from benchmarks.harness.compare import Result
from benchmarks.harness.contenders import Job
from benchmarks.harness.models import MODELS
from tests.support.commands import is_running, wait_until
from tools import gpu_test
from tools.gpu_test import Part, run_part, verdict_of
from tools.timed_run import TimedRun, run_command


def run_tests(folder, source):
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (folder / "test_it.py").write_text(f"import os, time, pytest\npytestmark = pytest.mark.gpu\n{source}")
    return run_part(Part("part", 1, [str(folder)]), folder, 60, 1, [])


def test_a_part_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_test, "TEST_SECONDS", 1)
    source = "def test_a(): raise ValueError('the cause')\ndef test_b(): time.sleep(600)\ndef test_c(): pass"
    outcome = run_tests(tmp_path, source)
    assert outcome.counts == {"failed": 2, "passed": 1}
    assert outcome.problems == [
        "`test_it.py::test_a`: ValueError: the cause",
        "`test_it.py::test_b`: it hung or crashed",
    ]
    assert verdict_of([outcome], backend_works=True) == "FAILED"


def test_a_part_that_is_killed_keeps_what_it_had_and_does_not_pass(tmp_path):
    source = "@pytest.mark.parametrize('n', range(3))\ndef test_a(n): pass\ndef test_b(): os.killpg(0, 9)"
    outcome = run_tests(tmp_path, source)
    assert outcome.counts["passed"] == 1  # One variant of each test comes first.
    assert outcome.counts["not run"] + outcome.counts["unfinished"] == 3
    assert verdict_of([outcome], backend_works=True) == "INCOMPLETE"


def test_a_command_that_passes_its_deadline_is_ended_with_all_that_it_started(tmp_path):
    script = "setsid sleep 60 & echo $!; (sleep 60 & echo $!); sleep 60"
    start = time.monotonic()
    assert run_command(["sh", "-c", script], tmp_path / "log", 1) is None
    assert time.monotonic() - start < 30
    left_its_group, orphan = map(int, (tmp_path / "log").read_text().split())
    wait_until(lambda: not is_running(left_its_group) and not is_running(orphan), 10)


def test_an_unknown_device_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("DSBACKEND_TEST_DEVICE", "gpu")
    with pytest.raises(SystemExit, match="one of: cuda, standin, cpu"):
        TimedRun("gpu-test", argparse.Namespace(spent=0, limit=60, out=tmp_path))


def test_the_flops_behind_mfu_are_what_torch_counts():
    model = MODELS["tiny-llama"]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.build()(**model.batch(0, 0, torch.device("cpu"))).loss.backward()
    # The rotary angles are one more small product.
    assert model.flops_per_token() * model.tokens == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_figures_of_a_row():
    result = Result(Job("llama3.2-1b", "dsbackend"), [0.2, 0.25, 0.5], peak_bytes=3 * 2**30)
    # 1,235,746,816 weights in products, and attention: 10.64 GFLOP a token.
    expected = {"ms/step": "250", "range": "200-500", "tokens/s a GPU": "32,768", "MFU": "35.2%", "peak MiB": 3072}
    assert figures_of(result, peak_tflops=989) == expected
