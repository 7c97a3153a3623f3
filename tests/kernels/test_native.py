"""The C++ extensions as a part of a process: threads, the GIL, fork, and the choice of backend."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import dsbackend_kernels as kernels
from dsbackend_kernels import backends, native
from tests.support.ranks import Ranks

needs_extension = pytest.mark.usefixtures("cpp_kernels")


def lamb_and_norm():
    param, grad, first, second = (torch.linspace(0.1, end, 200_003).bfloat16() for end in (1, -2, 3, 4))
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.1, "step": 3, "seed": 7}
    kernels.adam_step(param, grad, first, second, **options)
    kernels.lamb_step(param, grad, first, second, **options)
    kernels.accumulate(grad, [first, second], add=True)
    return param, grad, kernels.sum_of_squares([param, first[:5], second])


@needs_extension
def test_results_do_not_depend_on_the_thread_count(threads):
    threads(1)
    expected = lamb_and_norm()
    threads(5)
    assert all(map(torch.equal, lamb_and_norm(), expected))


def sum_in_a_forked_child():
    torch.set_num_threads(3)
    values = torch.ones(2**20)
    kernels.sum_of_squares([values])  # OpenMP now has threads, which the child will lack.
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(0 if kernels.sum_of_squares([values]).item() == 2**20 else 1)
    return os.waitpid(child, 0)[1]


@needs_extension
def test_threads_work_in_a_forked_child():
    with Ranks(1, timeout=None) as ranks:
        assert ranks.run(sum_in_a_forked_child) == [0]


@needs_extension
def test_other_threads_run_during_a_kernel():
    values, ticks, interval = torch.ones(2**20), [], sys.getswitchinterval()
    extension, total = next(iter(native.load().values())), torch.zeros(())
    start = threading.Event()
    other = threading.Thread(target=lambda: start.wait() and ticks.append(1))
    other.start()
    sys.setswitchinterval(1000)  # So the other thread runs only if the kernel lets go of the GIL.
    try:
        start.set()
        deadline = time.monotonic() + 10
        while not ticks and time.monotonic() < deadline:
            extension.sum_of_squares([values] * 20, total)
        assert ticks
    finally:
        sys.setswitchinterval(interval)
        other.join()


@needs_extension
def test_an_update_restores_the_floating_point_mode():
    lamb_and_norm()
    assert (torch.tensor([1e-38]) / 8).item() > 0


def test_an_unknown_backend_is_named():
    with kernels.use_backend("avx1024"), pytest.raises(ValueError, match=r"'avx1024' is not available.*reference"):
        kernels.sum_of_squares([torch.ones(1)])


def test_without_the_extension_the_reference_runs_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(native, "load", dict)
    monkeypatch.setattr(backends, "_choose", backends._choose.__wrapped__)
    assert "Install a C++ compiler" in kernels.describe()["CPU kernels"]
    assert kernels.sum_of_squares([torch.full((4,), 2.0)]) == 16


def test_importing_the_kernels_imports_nothing_heavy():
    program = (
        "import sys, dsbackend_kernels; sys.exit(bool({'triton', 'torch._dynamo', 'dsbackend'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
