"""`overlap_param_gather`. The stand-in GPU reports any use of a weight that its all-gather is not ordered before."""

import copy
import io
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import dsbackend
from dsbackend._torch_private import CAN_GUARD_STORAGE
from dsbackend.errors import ConfigError
from dsbackend_kernels.backends import use_backend
from tests.support.gpu_standin import checker
from tests.support.jobs import Job, TinyModel, cross_entropy, train, whole_weights, with_dsbackend
from tests.support.ranks import DEVICE, run_on_ranks, run_on_standin

PLAIN = Job(steps=3, accumulation=2, clipping=0.5, extra={"bf16": {"enabled": True}})
OVERLAPPED = replace(PLAIN, extra={**PLAIN.extra, "dsbackend": {"overlap_param_gather": True}})


def step(engine, index):
    for slot in range(PLAIN.accumulation):
        engine.backward(cross_entropy(engine, index, 2 * slot + torch.distributed.get_rank()))
        engine.step()


def count_in_flight(engine):
    return sum(bucket.pending_gather is not None for bucket in engine.runtime.buckets)


@use_backend("reference")
def both_runs(stage, zero):
    return [vars(with_dsbackend(replace(job, zero=zero), stage)) for job in (PLAIN, OVERLAPPED)]


@pytest.mark.parametrize(
    ("run", "stage", "zero"),
    [(run_on_ranks, 1, {}), (run_on_standin, 2, {"offload_optimizer": {"device": "cpu", "pin_memory": True}})],
)
def test_it_changes_no_bit(run, stage, zero):
    for plain, overlapped in run(both_runs, stage, zero):
        torch.testing.assert_close(overlapped, plain, rtol=0, atol=0)


def in_flight_at_each_block():
    engine = OVERLAPPED.start(2)
    step(engine, 0)
    engine.zero_grad()
    sizes = [(param.shape, param.numel(), param.device, param.grad) for param in engine.parameters()]
    counts = [count_in_flight(engine)]
    for block in engine.module.blocks:
        block.register_forward_pre_hook(lambda *_: counts.append(count_in_flight(engine)))
    cross_entropy(engine, 1, 0)
    return counts, len(sizes), {type(param) for param in engine.parameters()}


def test_a_forward_waits_for_one_bucket_after_another():
    counts, _, types = run_on_standin(in_flight_at_each_block)[0]
    assert counts == [4, 2, 1, 0]
    assert types == {torch.nn.Parameter}


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def on_side_stream(weight):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        weight.abs()
    values = weight.clone()
    torch.cuda.current_stream().wait_stream(stream)
    return values


def saved_and_loaded(engine, folder):
    engine.save_checkpoint(folder)
    step(engine, 7)
    engine.load_checkpoint(folder)
    return last_weight(engine)


def offloaded(engine):
    engine.offload_states()
    engine.reload_states()
    return last_weight(engine)


def replaced(engine):
    last_weight(engine).data = torch.ones_like(last_weight(engine))
    return last_weight(engine)


def last_weight(engine):
    return engine.module.blocks[-1].down.weight


@use_backend("reference")  # Triton's interpreter would take most of the time.
def uses_after_a_step(job, folder):
    engine = job.start(2)
    weight, name = last_weight(engine), "blocks.2.down.weight"
    uses = [
        lambda: weight * 2,
        lambda: weight.data,
        lambda: weight.T,
        lambda: torch.stack([weight, weight]),
        lambda: torch._foreach_mul([weight], 2)[0],
        lambda: torch.add(torch.zeros(1, device="cuda"), other=weight),
        lambda: weight.data.clamp_(max=0.1),
        lambda: engine.module.state_dict()[name],
        lambda: saved(weight),
        lambda: copy.deepcopy(engine.module).blocks[-1].down.weight,
        lambda: torch.nn.Parameter(last_weight(engine)),
        lambda: torch.tensor(last_weight(engine)),
        lambda: on_side_stream(weight),
        lambda: engine.module.blocks[-1].down(torch.ones(21, device="cuda", dtype=weight.dtype)),
        lambda: dsbackend.utils.safe_get_full_fp32_param(weight),
        lambda: whole_weights(engine.module)[name],
        lambda: saved_and_loaded(engine, folder),
        lambda: offloaded(engine),
        lambda: replaced(engine),
        lambda: engine.destroy() or weight,
    ]
    results, in_flight = [], []
    for index, use in enumerate(uses):
        step(engine, index)
        in_flight.append(count_in_flight(engine))
        results.append(use().detach().cpu())
    return results, in_flight


def test_any_other_use_waits_first(tmp_path):
    job = replace(OVERLAPPED, optimizer=plain_sgd)
    want, _ = run_on_standin(uses_after_a_step, replace(job, extra=PLAIN.extra), tmp_path / "plain")[0]
    got, in_flight = run_on_standin(uses_after_a_step, job, tmp_path / "overlapped")[0]
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert set(in_flight) == {4}


def uses_that_pass_a_subclass_by():
    engine = replace(OVERLAPPED, extra={"dsbackend": OVERLAPPED.extra["dsbackend"]}).start(2)
    weight, ones = last_weight(engine), torch.ones(13, device=DEVICE)
    traced = torch.jit.trace(engine.module.blocks[-1], ones)
    uses = [
        lambda: torch.tensor(weight),
        lambda: torch.as_tensor(weight, dtype=torch.float64),
        lambda: ones.new_tensor(weight),
        lambda: weight.as_subclass(torch.Tensor).clone(),
        lambda: torch.vmap(torch.sum)(weight),
        lambda: traced(ones),
    ]
    step(engine, 0)
    for use in uses:
        with pytest.raises(RuntimeError, match="cannot wait for them") if CAN_GUARD_STORAGE else nullcontext():
            assert use().isnan().all()
    with dsbackend.zero.GatheredParameters(engine.parameters()):
        results = [use().detach().cpu() for use in uses]
    return results[0], whole_weights(engine.module)["blocks.2.down.weight"]


@pytest.mark.parametrize("run", [run_on_ranks, pytest.param(run_on_standin, marks=pytest.mark.slow)])
def test_a_use_that_cannot_wait_never_reads_old_values(run):
    for got, want in run(uses_that_pass_a_subclass_by):
        assert torch.equal(got, want)


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def read_around_the_guard():
    engine = OVERLAPPED.start(2)
    step(engine, 0)
    engine.runtime.buckets[-1].flat.clone()
    problems = list(checker.problems)
    checker.problems.clear()
    return problems


def test_the_stand_in_would_notice_a_use_that_does_not_wait():
    (problem,) = run_on_standin(read_around_the_guard)[0]
    assert problem.startswith("race")


def keep_a_view():
    engine = OVERLAPPED.start(2)
    view = last_weight(engine).detach()
    step(engine, 0)
    values, with_view = view.cpu(), count_in_flight(engine)
    is_current = torch.equal(values, last_weight(engine).cpu())
    del view
    step(engine, 1)
    return is_current, with_view, count_in_flight(engine)


def test_a_bucket_with_a_kept_view_is_waited_for_in_the_step():
    assert run_on_standin(keep_a_view) == [(True, 3, 4)] * 2


def read_on_one_rank():
    engine = OVERLAPPED.start(1)
    step(engine, 0)
    if torch.distributed.get_rank() == 0:
        last_weight(engine).sum()
    return train(engine, OVERLAPPED, steps=[1]).weights


def test_one_rank_may_read_alone():
    first, second = run_on_ranks(read_on_one_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def graphs_for_compiled_blocks(job):
    graphs = []
    torch.compiler.reset()
    engine = job.start(2)
    for block in engine.module.blocks:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for index in range(3):
        step(engine, index)
    return len(graphs), whole_weights(engine.module)


def test_compiled_blocks_never_meet_the_guard():
    want, got = (run_on_ranks(graphs_for_compiled_blocks, job)[0] for job in (PLAIN, OVERLAPPED))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def start_at_other_stages():
    for stage in (0, 3):
        with pytest.raises(ConfigError, match="needs ZeRO stage 1 or 2"):
            OVERLAPPED.start(stage)
    reference = dsbackend.initialize(model=TinyModel(), config=OVERLAPPED.config(0))[0]
    return cross_entropy(reference, 0, 0).item(), cross_entropy(TinyModel().to(DEVICE, torch.bfloat16), 0, 0).item()


def test_other_stages_refuse_it_but_a_reference_model_may_share_the_config():
    for got, want in run_on_ranks(start_at_other_stages):
        assert got == want
