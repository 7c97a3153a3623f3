"""`engine.full_parameters` against the plain model, and against PEFT's own merge."""

import copy
import gc

import pytest
import torch
from torch import nn

from dsbackend import initialize, parallel
from dsbackend.errors import UnsupportedError, UsageError
from tests.support import parallel_jobs, pipeline_jobs
from tests.support.jobs import Job, TinyModel, train
from tests.support.ranks import DEVICE, run_on_gpu, run_on_ranks
from tests.support.strict import strict_transport


def on_host(named):
    pairs = [(name, values.detach().cpu()) for name, values in named]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def compare_with_the_plain_model(stage, zero):
    job = Job(zero=zero, steps=1)
    with strict_transport():
        engine = job.start(stage)
        first = list(engine.full_parameters(prefetch_numel=300))
        trained = train(engine, job).weights
        engine.offload_states()
        second = list(engine.full_parameters())
        for _ in engine.full_parameters():
            break  # The prefetched tensors must still be waited for.
    want = on_host(TinyModel().named_parameters())
    assert [name for name, _ in first] == list(want)
    assert {values.device.type for _, values in first + second} == {DEVICE}
    assert_equal(on_host(first), want)  # They are copies, which the step has not changed.
    assert_equal(on_host(second), {name: trained[name] for name in want})


@pytest.mark.parametrize("stage", range(4))
def test_every_stage(stage):
    run_on_ranks(compare_with_the_plain_model, stage, {})


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "device"), [(2, "none"), (3, "none"), (3, "cpu"), (3, "nvme")])
def test_on_a_gpu_with_offload(stage, device, tmp_path):
    target = {"device": device, "pin_memory": True, **({"nvme_path": str(tmp_path)} if device == "nvme" else {})}
    run_on_gpu(compare_with_the_plain_model, stage, {} if device == "none" else {"offload_param": target})


def from_parallel_model(job):
    with strict_transport():
        try:
            return on_host(parallel_jobs.make_engine(job).full_parameters(prefetch_numel=500))
        finally:
            parallel.use_mpu(None)


@pytest.mark.parametrize(
    ("world", "degrees"),
    [(2, {"automatic": 2}), (2, {"experts": 2}), (4, {"tensor": 2, "experts": 2, "splits_experts": True})],
)
def test_tensor_and_expert_parallelism(world, degrees):
    job = parallel_jobs.Job(stage=3, zero={"stage3_param_persistence_threshold": 0}, **degrees)
    for got in run_on_ranks(from_parallel_model, job, world=world):
        assert_equal(got, on_host(parallel_jobs.Model(job).named_parameters()))


def from_pipeline(job):
    with strict_transport():
        return on_host(job.start().full_parameters())


@pytest.mark.parametrize(("world", "schedule", "stage"), [(2, "dualpipev", 1), (4, "1f1b", 3)])
def test_every_rank_of_a_pipeline_gets_all_layers(world, schedule, stage):
    for got in run_on_ranks(from_pipeline, pipeline_jobs.Job(schedule, zero=stage), world=world):
        assert_equal(got, on_host(nn.Sequential(*pipeline_jobs.make_layers()).named_parameters()))


def compare_with_pefts_merge(stage, degree, dtype, options):
    from peft import LoraConfig, get_peft_model

    model = parallel_jobs.Model(parallel_jobs.Job())
    options = {"target_modules": ["q_proj", "o_proj", "gate_up_proj", "down_proj"], **options}
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=5, init_lora_weights=False, **options)).to(dtype)
    want = on_host(copy.deepcopy(model).to(DEVICE).merge_and_unload().named_parameters())
    extra = {"tensor_parallel": {"autotp_size": degree}, "bf16": {"enabled": dtype == torch.bfloat16}}
    with strict_transport():
        engine = Job(model=lambda: model, optimizer=parallel_jobs.sgd, extra=extra).start(stage)
        before = on_host(engine.full_parameters())
        for prefetch_numel in (0, None):
            got = on_host(engine.full_parameters(merge_lora=True, prefetch_numel=prefetch_numel))
            assert list(got) == list(want)
            # The product of two shards may be summed in another order than that of the full matrices.
            torch.testing.assert_close(got, want, rtol=0, atol=0 if degree == 1 else 1e-6)
        assert_equal(on_host(engine.full_parameters()), before)


@pytest.mark.parametrize(
    ("stage", "degree", "dtype", "options"),
    [
        (2, 1, torch.float32, {"lora_bias": True}),
        (3, 1, torch.bfloat16, {"use_rslora": True, "modules_to_save": ["lm_head", "norm_1"]}),
        (3, 1, torch.float32, {"use_dora": True}),
        (3, 1, torch.float32, {"target_modules": ["embed_tokens", "lm_head"]}),  # They are tied.
        (3, 1, torch.float32, {"trainable_token_indices": {"embed_tokens": [1, 5]}}),
        (3, 1, torch.float32, {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
        (3, 2, torch.float32, {}),
    ],
)
def test_merged_adapters(stage, degree, dtype, options):
    run_on_ranks(compare_with_pefts_merge, stage, degree, dtype, options)


def merge_in_a_pipeline():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=False)
    model = get_peft_model(nn.Sequential(*pipeline_jobs.make_layers()), config).to(DEVICE)
    want = on_host(copy.deepcopy(model).merge_and_unload().named_parameters())
    engine = pipeline_jobs.Job(zero=1).start(list(model.get_base_model()))
    assert_equal(on_host(engine.full_parameters(merge_lora=True)), want)


def test_each_pipeline_stage_merges_its_own_layers():
    run_on_ranks(merge_in_a_pipeline)


def peak_of_a_loop(prefetch_numel):
    engine = Job(model=lambda: nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))).start(3)
    gc.collect()  # Or an earlier test's engine may be freed during the loop.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in engine.full_parameters(prefetch_numel=prefetch_numel):
        pass
    return (torch.cuda.max_memory_allocated() - before) / (4 * 64 * 64)


@pytest.mark.gpu
@pytest.mark.parametrize("ahead", [0, 3])
def test_memory_is_the_prefetch_and_two_tensors(ahead):
    """The loop's variable still holds one tensor while the next is made."""
    assert run_on_gpu(peak_of_a_loop, ahead * 64 * 64) == [ahead + 2] * 2


def misuse():
    job = Job(steps=1)
    engine = job.start(3)
    with pytest.raises(UsageError, match="prefetch_numel is -1"):
        next(engine.full_parameters(prefetch_numel=-1))
    with pytest.raises(UsageError, match="updated during full_parameters"):
        for _ in engine.full_parameters():
            train(engine, job)


def test_misuse_is_named():
    run_on_ranks(misuse)


def merge_into_a_quantized_layer():
    from bitsandbytes.nn import Linear4bit
    from peft import LoraConfig, get_peft_model

    base = nn.Sequential(Linear4bit(64, 64, quant_type="nf4").to("cpu"))
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["0"]))
    engine = initialize(model=model, config={"train_micro_batch_size_per_gpu": 1})[0]
    with pytest.raises(UnsupportedError, match=r"0\.base_layer\.weight, which is quantized"):
        next(engine.full_parameters(merge_lora=True))
    assert any("lora_A" in name for name, _ in list(engine.full_parameters()))


def test_adapters_are_not_merged_into_quantized_weights():
    run_on_ranks(merge_into_a_quantized_layer)
