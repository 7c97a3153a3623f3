"""Every config that `dsbackend plan` writes is one that the engine takes, and runs as planned."""

import json
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.plan.hardware import KNOWN
from dsbackend.plan.job import DEFAULT_CONFIG, Choice, with_zero
from dsbackend.plan.job import Job as PlannedJob
from dsbackend.plan.models import Model
from dsbackend.plan.parts import Parts
from dsbackend.plan.request import Request
from dsbackend.plan.search import OFFLOADS, Fixed, Search
from dsbackend.zero.attributes import full_shape
from tests.plan.test_planner import LLAMA, MIXTRAL, folder_of, run_plan
from tests.support.jobs import Job, TinyModel, train
from tests.support.ranks import DEVICE, run_on_ranks

SIZES = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 3}
TOTAL = {"train_batch_size": 4}
LAMB = {"optimizer": {"type": "Lamb"}}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 100, "n_positions": 16}


def write_plan(tmp_path, model, extra, *options):
    (tmp_path / "given.json").write_text(json.dumps({**DEFAULT_CONFIG, "log_level": "warning", **extra}))
    files = ("--config", tmp_path / "given.json", "--out", tmp_path / "out.json")
    return run_plan(folder_of(model, tmp_path), "--gpu-memory", 80, *files, *options)


def run_written(folder, num_stages):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    if num_stages > 1:
        model = dsbackend.pipe.from_causal_lm(model, num_stages=num_stages)
    engine = dsbackend.initialize(model=model, config=folder / "out.json")[0]
    tokens = torch.arange(8, device=DEVICE).view(1, 8)
    if num_stages > 1:
        engine.train_batch(iter([(tokens, tokens)] * 4))
    else:
        engine.backward(engine(input_ids=tokens, labels=tokens, position_ids=tokens).loss)
        engine.step()
    mesh = engine.mesh
    found = {
        "ranks": [group.size for group in (mesh.data, mesh["tp"], mesh["pp"], mesh["sp"])],
        "accumulation": engine.gradient_accumulation_steps(),
        "numel": sum(torch.Size(full_shape(param)).numel() for param in model.parameters()),
        "pipeline": (engine.pipeline_schedule, model.activation_checkpoint_interval) if num_stages > 1 else None,
    }
    engine.destroy()
    return found


@pytest.mark.parametrize(
    ("model", "extra", "options", "ranks"),
    [
        (LLAMA, {**TOTAL, "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, [], [2, 1, 1, 1]),
        (LLAMA, TOTAL, ["--tp", 2], [1, 2, 1, 1]),
        ({**LLAMA, "num_key_value_heads": 1}, {"tensor_parallel": {"autotp_size": 2}}, [], [1, 2, 1, 1]),
        (MIXTRAL, SIZES, ["--tp", 2], [1, 2, 1, 1]),
        (MIXTRAL, SIZES, ["--ep", 2], [2, 1, 1, 1]),
        (GPT2, {}, ["--tp", 2], [1, 2, 1, 1]),
        (LLAMA, TOTAL, ["--sp", 2], [2, 1, 1, 2]),
        (LLAMA, {**TOTAL, "sequence_parallel_size": 2}, [], [2, 1, 1, 2]),
        (LLAMA, TOTAL, ["--pp", 2, "--schedule", "interleaved", "--checkpointing"], [1, 1, 2, 1]),
    ],
)
def test_the_engine_runs_the_config_as_planned(model, extra, options, ranks, tmp_path):
    result = write_plan(tmp_path, model, extra, "--gpus", 2, *options)
    assert result.exit_code == 0, result.output
    found = run_on_ranks(run_written, tmp_path, ranks[2])[0]
    assert found["ranks"] == ranks and f"ZeRO over {ranks[0]};" in result.output
    assert f" {found['accumulation']} micro-batch(es) in a step" in result.output
    if ranks[2] > 1:
        assert found["pipeline"] == ("interleaved", 1) and "num_stages=2" in result.output
        return
    search = Request(str(tmp_path / "out.json"), gpus=2).search(str(tmp_path), varies_layout=False)
    state = search.pricer.zero_costs(next(search.layouts())._replace(zero=Choice(0), steps=1))[0].state
    assert state == pytest.approx(16 * found["numel"], rel=0.003)  # At stage 0, and but for padding.


@pytest.mark.parametrize(
    ("model", "extra", "options", "way_out"),
    [
        ({**MIXTRAL, "num_local_experts": 4}, {}, ["--ep", 8], r"Use one of \[1, 2, 4\]"),
        (LLAMA, {}, ["--tp", 8], r"Use one of \[1, 2, 4\]"),
        (LLAMA, {}, ["--pp", 4, "--schedule", "interleaved"], "fewer stages"),
        (LLAMA, LAMB, ["--tp", 2], "no --tp"),
        (LLAMA, {**LAMB, "bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, [], "in fp32"),
        (LLAMA, {"data_parallel_size": 4}, [], "should be 8"),
        (LLAMA, {"train_micro_batch_size_per_gpu": None}, [], "Add one"),
        (LLAMA, {"scheduler": {"type": "WarmUpLR"}}, [], "WarmupLR"),
        (LLAMA, {"dsbackend": {"fused_kernels": ["rmsnorm"]}}, [], "rms_norm"),
    ],
)
def test_where_no_config_would_run_as_planned_none_is_written(model, extra, options, way_out, tmp_path):
    result = write_plan(tmp_path, model, extra, "--gpus", 8, *options)
    assert result.exit_code == 1 and re.search(way_out, result.output), result.output
    assert not (tmp_path / "out.json").exists()


def test_a_disk_is_never_guessed():
    result = run_plan("7B", "--gpu-memory", 24, "--host-memory", 32)
    assert result.exit_code == 1 and "--nvme-path" in result.output and "{" not in result.output


def test_automatic_offload_gives_way_to_the_planned_placement(tmp_path):
    write_plan(tmp_path, LLAMA, {"dsbackend": {"offload": "auto", "offload_budget": 1000, "fused_kernels": True}})
    assert json.loads((tmp_path / "out.json").read_text())["dsbackend"] == {"fused_kernels": True}


def test_open_accumulation_is_planned_for_the_memory_that_accumulating_takes():
    searches = [
        Request({**DEFAULT_CONFIG, "gradient_accumulation_steps": steps}, gpus=2).search("10M", varies_layout=False)
        for steps in (1, 8, "auto")
    ]
    one, many, left_open = (each.pricer.zero_costs(each.by_stage()[2].layout)[0] for each in searches)
    assert one.state < many.state == left_open.state


def offered_and_accepted(extra, folder):
    raw = {**DEFAULT_CONFIG, "log_level": "warning", **extra}
    planned = PlannedJob(raw, KNOWN["h100"], dist.get_world_size(), sequence=0)
    search = Search(planned, Parts(Model.of(TinyModel()), planned.config), Fixed())
    accepted = []
    for choice in (*map(Choice, range(4)), *OFFLOADS):
        job = replace(Job(), optimizer=lambda model: None, extra=with_zero(raw, choice, str(folder)))
        try:
            engine = job.start(choice.stage)
        except (ConfigError, UnsupportedError):
            continue
        train(engine, job, steps=[0])
        engine.destroy()
        accepted.append(choice)
    return [each.layout.zero for each in search.by_stage()], accepted


@pytest.mark.parametrize(
    "extra",
    [
        {},
        LAMB,
        {"optimizer": {"type": "RMSprop"}},
        {"zero_optimization": {"zero_hpz_partition_size": 3}},
        {**LAMB, "zero_optimization": {"zero_hpz_partition_size": 2}},
    ],
    ids=str,
)
def test_the_table_has_exactly_the_choices_that_the_engine_takes(extra, tmp_path):
    offered, accepted = run_on_ranks(offered_and_accepted, extra, tmp_path)[0]
    assert offered == accepted and len(offered) >= 5
