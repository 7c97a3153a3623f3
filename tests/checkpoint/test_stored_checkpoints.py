"""Checkpoints that the first release wrote, in format 1, load in every later one."""

import runpy
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from dsbackend import checkpoint
from tests.checkpoint.stored_jobs import CLIENT_STATE, DATA, JOBS, LATER_STEPS, SAVED_STEPS, start, train, weights_of
from tests.support.ranks import run_on_ranks

# Of weights near 1, which two steps move by about 0.1: one rounding in 16 bits, and the order of sums in fp32.
TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1.6e-2}


def expected(name, moment):
    tensors = load_file(DATA / name / "expected.safetensors")
    return {key.removeprefix(f"{moment}/"): tensor for key, tensor in tensors.items() if key.startswith(moment)}


def assert_has(weights, wanted, tolerance):
    """`weights` may be more precise, and may name a tied weight more often."""
    rounded = {name: weights[name].to(tensor.dtype) for name, tensor in wanted.items()}
    torch.testing.assert_close(rounded, wanted, rtol=0, atol=tolerance)


def resume(name, job):
    engine = start(job, seed=1)
    _, client_state = engine.load_checkpoint(str(DATA / name))
    facts = {"steps": engine.global_steps, "scale": engine.optimizer.cur_scale if job.precision == "fp16" else None}
    loaded = weights_of(engine)
    train(engine, job, LATER_STEPS)
    later = weights_of(engine)
    engine.destroy()
    return client_state, facts, loaded, later


@pytest.mark.parametrize("changes", [{}, {"degree": 1, "world": 2, "stage": 2}], ids=["same", "other"])
@pytest.mark.parametrize("name", JOBS)
def test_it_resumes_on_any_layout(name, changes):
    job = replace(JOBS[name], **changes)

    client_state, facts, loaded, later = run_on_ranks(resume, name, job, world=job.world)[0]

    assert repr({key: client_state[key] for key in CLIENT_STATE}) == repr(CLIENT_STATE)
    assert facts == {"steps": SAVED_STEPS, "scale": 32 if job.precision == "fp16" else None}
    assert_has(loaded, expected(name, "saved"), 0)
    assert_has(later, expected(name, "later"), TOLERANCES[job.precision])


@pytest.mark.parametrize("name", JOBS)
def test_it_verifies_and_merges(name, tmp_path):
    assert checkpoint.verify(DATA / name)["problems"] == []
    checkpoint.merge(DATA / name, tmp_path)
    assert_has(load_file(tmp_path / "model.safetensors"), expected(name, "saved"), 0)


@pytest.mark.parametrize("name", JOBS)
def test_the_script_in_its_folder_runs(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["zero_to_fp32.py", str(DATA / name), str(tmp_path)])
    runpy.run_path(str(DATA / name / "zero_to_fp32.py"), run_name="__main__")
    assert_has(torch.load(tmp_path / "pytorch_model.bin", weights_only=True), expected(name, "saved"), 0)
