"""Real ranks for tests: processes forked from a server that has already imported torch, reused between tests.

DSBACKEND_TEST_DEVICE picks the device: "cpu", "cuda", or "standin" for the stand-in GPU. Ranks on a GPU use NCCL,
also where they share a card, unless DSBACKEND_TEST_BACKEND is "gloo". DSBACKEND_TEST_DELAYS=1 delays their transfers.
"""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import SkipTest


def _choice(variable, *choices):
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise ValueError(f'{variable} is "{value}". It should be one of: {", ".join(choices)}.')
    return value


_DEVICE_TYPES = {"cpu": "cpu", "cuda": "cuda", "standin": "cuda"}

TEST_DEVICE = _choice("DSBACKEND_TEST_DEVICE", *_DEVICE_TYPES)
DEVICE = _DEVICE_TYPES[TEST_DEVICE]  # torch's name for it.
SHARED_CARD_BACKEND = _choice("DSBACKEND_TEST_BACKEND", "nccl", "gloo")
_HAS_DELAYS = _choice("DSBACKEND_TEST_DELAYS", "0", "1") == "1"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
_pools = {}
GPU = "cuda" if TEST_DEVICE == "cuda" else "standin"  # For tests that need one.


class RankError(AssertionError):
    """A rank raised, died or passed its deadline."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def prepare_device():
    """Call it in a process before anything there looks for a GPU."""
    if TEST_DEVICE == "standin":
        from tests.support import gpu_standin

        gpu_standin.activate()


@contextmanager
def device_checks():
    """Each test runs within it, and so does each call on a rank."""
    with ExitStack() as checks:
        if TEST_DEVICE == "standin":
            from tests.support.gpu_standin import checker

            checks.enter_context(checker.no_problems())
        if _HAS_DELAYS and DEVICE == "cuda":
            from tests.support.delays import delayed_transfers

            checks.enter_context(delayed_transfers())
        yield


def _build_standin():
    import torch

    from tests.support.gpu_standin import extension

    if (torch.version.cuda or torch.version.hip) and torch.cuda.is_available():
        raise SkipTest("The stand-in cannot replace a real GPU. `make gpu-test` runs the device's code on this one.")
    extension.build()


def _select_gpu(rank, world):
    """Returns the backend to use."""
    import torch

    os.environ["LOCAL_RANK"] = str(index := rank % torch.cuda.device_count())  # Clients take it for the card's number.
    torch.cuda.set_device(index)
    if world <= torch.cuda.device_count():
        return "nccl"
    # NCCL refuses a shared card only within one host. As hosts of their own, the ranks talk over sockets.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    return SHARED_CARD_BACKEND


def _serve(pipe, rank, world, port, timeout, device):
    import torch
    import torch.distributed as dist

    global TEST_DEVICE, DEVICE  # No test module has read them yet: the first message imports it.
    TEST_DEVICE, DEVICE = device, _DEVICE_TYPES[device]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR=DEVICE)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # Or a DataLoader's workers would each import torch anew.
    prepare_device()
    if timeout is not None:
        if hasattr(os, "SCHED_BATCH"):  # Gloo's thread else preempts the thread whose lock it then spins for.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        backend = _select_gpu(rank, world) if DEVICE == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    num_modules = len(sys.modules)
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            work, args, kwargs = pickle.loads(message)
            with device_checks():
                reply = pickle.dumps((True, work(*args, **kwargs)))
            pipe.send_bytes(reply)
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
        # Each collection would take long over a library as large as transformers.
        if timeout is not None and len(sys.modules) > num_modules + 100:
            num_modules = len(sys.modules)
            gc.collect()
            gc.freeze()


class Ranks:
    """`world` new processes. They join a process group unless `timeout` is None, then each calls `setup`."""

    def __init__(self, world, timeout=60, setup=None, device=TEST_DEVICE):
        if device == "standin":
            _build_standin()  # Here no deadline is running.
        port = free_port()
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs, rank, world, port, timeout, device))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        if setup:
            try:
                self.run(setup)
            except BaseException:
                self.close()
                raise

    def outcomes(self, work, *args, deadline=120, **kwargs):
        """Call a module-level function on every rank. Yields (rank, succeeded, value or traceback) as they end."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((work, args, kwargs)))
        busy, end = {pipe: rank for rank, pipe in enumerate(self.pipes)}, time.monotonic() + deadline
        while busy:
            ready = wait(list(busy), max(end - time.monotonic(), 0))
            if not ready:
                raise RankError(f"ranks {sorted(busy.values())} are still running after {deadline} s")
            for pipe in ready:
                try:
                    outcome = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    outcome = (False, "the process died")
                yield busy.pop(pipe), *outcome

    def run(self, work, *args, **kwargs):
        """Every rank's return value, or a RankError with the first failure."""
        values = {}
        for rank, succeeded, value in self.outcomes(work, *args, **kwargs):
            if not succeeded:
                raise RankError(f"rank {rank} failed:\n{value}")
            values[rank] = value
        return [values[rank] for rank in sorted(values)]

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


def run_on_pool(world, setup, work, args, kwargs, device=TEST_DEVICE):
    """Run on the shared ranks that have this size, `setup` and device, starting them if need be."""
    key = (world, setup, device)
    if key not in _pools:
        _pools[key] = Ranks(world, setup=setup, device=device)
    try:
        return _pools[key].run(work, *args, **kwargs)
    except BaseException:
        _pools.pop(key).close()  # The others may be stuck in a collective.
        raise


def run_on_ranks(work, *args, world=2, **kwargs):
    """Run on ranks that tests share. A test that kills ranks or changes global state makes its own `Ranks`."""
    return run_on_pool(world, None, work, args, kwargs)


def use_redirect():
    import dsbackend.redirect

    dsbackend.redirect.install()


def run_on_redirected_ranks(work, *args, world=2, **kwargs):
    """Like `run_on_ranks`, where `import deepspeed` gives dsbackend. Import it inside `work`, not at the top."""
    return run_on_pool(world, use_redirect, work, args, kwargs)


def run_on_standin(work, *args, world=2, **kwargs):
    """Like `run_on_redirected_ranks`, on the stand-in GPU. It fails if the checker finds a problem.

    Within `work`, DEVICE is "cuda". Return tensors on the host, since the caller may have no GPU.
    """
    return run_on_pool(world, use_redirect, work, args, kwargs, "standin")


def run_on_gpu(work, *args, world=2, **kwargs):
    """Like `run_on_standin`, but on a real GPU where the tests are run on one."""
    return run_on_pool(world, use_redirect, work, args, kwargs, GPU)


def close_shared_ranks():
    while _pools:
        _pools.popitem()[1].close()
