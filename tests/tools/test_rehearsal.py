"""`make gpu-test` and `make gpu-bench` as on a cluster node: from a kit, with few packages and no network.

The stand-in takes the GPU's place. `make test-rehearsal` runs this; it needs root and iproute2.
"""

import re
import subprocess
import sys

import pytest

from tests.support.checkout import copy_checkout, python_with_only
from tests.support.commands import run_command

pytestmark = pytest.mark.slow

EIGHT_MINUTES = 480
WITHOUT_NETWORK = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; test -z "$(ip route)"; exec "$@"', "sh"]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Runs a target in a copy of the checkout that has a kit, and returns its report."""
    checkout = tmp_path_factory.mktemp("checkout")
    copy_checkout(checkout)
    version = f"ARGS=--python-version {sys.version_info.major}.{sys.version_info.minor}"
    subprocess.run(["make", "gpu-kit", f"PYTHON={sys.executable}", version], cwd=checkout, check=True, timeout=600)
    assert sum(wheel.stat().st_size for wheel in checkout.glob(".gpu-kit/*/*")) < 50 * 2**20
    python = python_with_only(["torch", "triton", "transformers", "pytest"], tmp_path_factory.mktemp("machine"))

    def run(target, arguments=""):
        command = [*WITHOUT_NETWORK, "make", target, f"PYTHON={python}", f"ARGS={arguments}"]
        variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "CUDA_VISIBLE_DEVICES": "0", "GLOO_SOCKET_IFNAME": None}
        status, output = run_command(command, checkout, EIGHT_MINUTES, DSBACKEND_TEST_DEVICE="standin", **variables)
        assert status == 0, output
        assert not (checkout / f"out/{target}.md").exists()
        report = (checkout / f"out/{target}-standin.md").read_text()
        assert report.startswith(f"# {target}: REHEARSAL on the stand-in GPU, not on a GPU")
        assert "C++ kernels built" in report
        assert len(report.splitlines()) < 60
        print(report)
        return report

    return run


def test_gpu_test(make):
    report = make("gpu-test", "--variants 1")
    assert "**PASSED**" in report
    for part in "jobs", "kernels", "delays", "rest":
        assert re.search(rf"\| {part} +\| +0 \| +[1-9]", report)


def test_gpu_bench(make):
    report = make("gpu-bench")
    rows = re.findall(r"^\| (\S.*?) +\| +3 \|(.*)\| +([\d.]+) \|$", report, re.MULTILINE)
    assert {name for name, _, _ in rows} >= {"dsbackend", "fsdp2", "deepspeed, torch's AdamW"}
    losses = [float(loss) for _, _, loss in rows]
    assert losses == pytest.approx([losses[0]] * len(rows), abs=0.05)
    assert not any(re.search(r"\d", figures) for _, figures, _ in rows)
