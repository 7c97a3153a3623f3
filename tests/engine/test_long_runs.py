"""What only a long run shows: leaks, and restarts that do not land where an undisturbed run does."""

import gc
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.jobs import Job, batch, train
from tests.support.ranks import Ranks, free_port


def usage_over_time(folder, stage, steps, in_background):
    job = Job(accumulation=2)
    if in_background:
        on_disk = {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}
        job = replace(job, zero=on_disk, extra={"dsbackend": {"async_checkpoint": True}})
    engine, process, usage = job.start(stage), psutil.Process(), []
    for tenth in range(10):
        train(engine, job, steps=range(tenth * steps // 10, (tenth + 1) * steps // 10))
        with torch.no_grad():
            engine(batch(0, 0)[0])
        engine.save_checkpoint(folder, "last")
        engine.load_checkpoint(folder)
        gc.collect()
        usage.append((process.memory_info().rss, process.num_fds(), process.num_threads(), len(gc.get_objects())))
    return usage


@pytest.mark.parametrize(
    ("stage", "steps", "in_background"),
    [
        (3, 100, False),
        pytest.param(2, 2000, False, marks=pytest.mark.slow),
        pytest.param(3, 2000, False, marks=pytest.mark.slow),
        pytest.param(3, 2000, True, marks=pytest.mark.slow),
    ],
)
def test_memory_files_and_threads_stay_flat(tmp_path, stage, steps, in_background):
    with Ranks(2) as ranks:
        for usage in ranks.run(usage_over_time, tmp_path, stage, steps, in_background, deadline=600):
            memory, files, threads, objects = (late - early for early, late in zip(usage[2], usage[-1], strict=True))
            assert (files, threads) == (0, 0)
            assert objects < 50  # One object a step would be 70 at the least.
            assert memory < 2**21


def resumable_job(folder, steps):
    """Runs in the launcher's ranks. Its loss is random, so the random state must come back too."""

    def loss(model, step, slot):
        return Job.loss(model, step, slot) * torch.rand(())

    job = Job(loss=loss, extra={"bf16": {"enabled": True}})
    engine = job.start(3)
    engine.load_checkpoint(folder)
    (folder / f"{os.getpid()}.running").touch()
    while engine.global_steps < steps:
        train(engine, job, steps=[engine.global_steps])
        engine.save_checkpoint(folder, "last")
    weights = engine._consolidated_16bit_state_dict()
    if weights:
        save_file({name: value.clone() for name, value in weights.items()}, folder / "final.safetensors")


def launch(folder, steps):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "dsbackend", "run", "--num_gpus", "2", "--master_port", str(free_port())]
    command += ["--max_restarts", "20", "--no_local_rank", "--module", __name__, str(folder), str(steps)]
    root = Path(__file__).parents[2]
    path = os.pathsep.join([str(root), str(Path(__file__).parent)])
    return subprocess.Popen(command, cwd=root, env={**os.environ, "PYTHONPATH": path, "DS_ACCELERATOR": "cpu"})


@pytest.mark.slow
def test_a_job_killed_at_twenty_random_moments_ends_on_the_undisturbed_weights(tmp_path):
    choose, folder, steps = random.Random(0), tmp_path / "killed", 400
    launcher, deadline = launch(folder, steps), time.monotonic() + 900
    try:
        for _ in range(20):
            while len(running := list(folder.glob("*.running"))) < 2:
                assert launcher.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            time.sleep(choose.uniform(0, 0.25))
            for marker in running:
                marker.unlink()
            os.kill(int(choose.choice(sorted(running)).stem), signal.SIGKILL)
        assert launcher.wait(300) == 0
        launcher = launch(tmp_path / "calm", steps)
        assert launcher.wait(300) == 0
    finally:
        launcher.terminate()
    got, want = (load_file(tmp_path / name / "final.safetensors") for name in ("killed", "calm"))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


if __name__ == "__main__":
    resumable_job(Path(sys.argv[1]), int(sys.argv[2]))
