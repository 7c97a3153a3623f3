"""The stand-in refuses what CUDA refuses, and finds each kind of missing wait. With the wait put back it is silent."""

import ctypes
import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.support.gpu_standin import checker
from tests.support.ranks import RankError, Ranks, run_on_standin


def on_standin(test):
    """Run the test's body on one stand-in rank."""

    @functools.wraps(test)
    def run(**arguments):
        run_on_standin(_call_body, run, arguments, world=1)

    return run


def _call_body(test, arguments):
    torch.cuda.synchronize()
    checker.reset()
    test.__wrapped__(**arguments)


def ones(count=4):
    return torch.ones(count, device="cuda")


def read_on_another_stream(waits):
    x, side = ones(), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    x.record_stream(side)


def free_under_another_stream(waits):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if waits:
        x.record_stream(side)
    del x
    ones()


def read_a_download(waits):
    host = ones().to("cpu", non_blocking=True)
    if waits:
        torch.cuda.current_stream().record_event().synchronize()
    assert (host.numpy()[0] == 1) == waits  # What goes around torch reads NaN.
    host.sum()


def overwrite_an_upload(waits):
    host = torch.ones(4).pin_memory()
    array = host.numpy()
    host.to("cuda", non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    array[0] = 2
    torch.cuda.synchronize()


def read_a_collective(waits):
    work = dist.all_reduce(x := ones(), async_op=True)
    if waits:
        work.wait()
    x.sum()
    work.wait()


def free_under_a_collective(waits):
    work = dist.all_gather_single(x := ones(), ones(), async_op=True)
    if waits:
        work.wait()
    x.untyped_storage().resize_(0)
    ones()
    work.wait()


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (read_on_another_stream, "race"),
        (free_under_another_stream, "freed in use"),
        (read_a_download, "race on pinned memory"),
        (overwrite_an_upload, "race on pinned memory"),
        (read_a_collective, "race"),
        (free_under_a_collective, "freed in use"),
    ],
)
@on_standin
def test_missing_waits(program, kind, waits):
    program(waits)
    problems = list(checker.problems)
    checker.problems.clear()
    assert [problem.partition(":")[0] for problem in problems] == ([] if waits else [kind])
    assert all("test_standin.py:" in problem for problem in problems)


def test_a_problem_on_a_rank_fails_the_test():
    with Ranks(1, device="standin") as ranks:
        with pytest.raises(RankError, match=r"race: aten::sum reads on stream \d+ at gpu/test_standin.py"):
            ranks.run(read_on_another_stream, False)
        ranks.run(read_on_another_stream, True)


@on_standin
def test_refusals():
    x, freed = ones(), ones()
    freed.untyped_storage().resize_(0)
    for call, message in [
        (lambda: x + torch.ones(4), "same device"),
        (lambda: torch.tensor(1.0).add_(x[0]), "same device"),
        (lambda: torch.ones(4)[x.long()], "same device"),
        (lambda: x.numpy(), "can't convert cuda"),
        (lambda: freed + 1, "illegal memory access"),
        (lambda: torch.randn(4, device="cuda", generator=torch.Generator()), "generator"),
        (lambda: dist.all_reduce(torch.ones(4)), "No backend type associated with device type cpu"),
        (lambda: dist.all_reduce(x[::2]), "contiguous"),
        (lambda: dist.all_reduce(x.short()), "data type is not supported"),
        (lambda: dist.all_gather_single(x[:2], x[1:3]), "overlap"),
    ]:
        with pytest.raises((AssertionError, RuntimeError, TypeError, ValueError), match=message):
            call()
    assert (x * torch.tensor(2.0))[torch.tensor([0, 1])].tolist() == [2, 2]


@on_standin
def test_following_a_device_pointer_crashes():
    x = ones()
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(x.data_ptr(), 4)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@on_standin
def test_values_and_random_state():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 9))
    tokens, grads = torch.arange(9), []
    for device in "cpu", "cuda":
        model.to(device).zero_grad()
        torch.nn.functional.cross_entropy(model(tokens.to(device)), tokens.to(device)).backward()
        grads.append([param.grad.to("cpu", copy=True) for param in model.parameters()])
    torch.testing.assert_close(*grads, rtol=0, atol=0)
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.dropout(ones(64), 0.5, True)
    torch.cuda.set_rng_state(device)
    assert torch.equal(first, torch.dropout(ones(64), 0.5, True)) and torch.equal(host, torch.get_rng_state())
    assert not checker.problems


@on_standin
def test_sync_debug_mode():
    x = ones()
    try:
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing"):
            x.cpu()
        torch.cuda.set_sync_debug_mode("error")
        x.to("cpu", non_blocking=True)
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def allocate_in_a_thread():
    """A new thread starts on cuda:0."""
    torch.cuda.set_device(1)
    ones()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(ones).result()


def test_memory_on_a_second_device_is_found():
    with Ranks(1, timeout=None, device="standin") as ranks, pytest.raises(RankError, match="second device"):
        ranks.run(allocate_in_a_thread)


@on_standin
def test_counts():
    x = torch.ones(256).cuda()
    dist.all_reduce(x.add_(1))
    x.sum().item()
    assert checker.counts == {
        "H2D bytes": 1024,
        "host syncs": 2,
        "launches": 2,
        "collectives": 1,
        "collective bytes": 1024,
    }
    assert checker.peak - checker.allocated == 512
