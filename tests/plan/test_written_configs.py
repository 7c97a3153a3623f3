"""Every config that `dsbackend plan` writes is one that the engine takes, and runs as planned."""

import json
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.config import load_config
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.plan.choices import _CHOICES, DEFAULT_CONFIG, Limits, Planner
from dsbackend.plan.models import load_model
from dsbackend.plan.parallelism import Degrees, blocks_of_one_rank
from dsbackend.plan.tensor_parallel import tensor_cuts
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
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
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
    planned = load_model(str(tmp_path))
    cuts = tensor_cuts(planned, load_config(tmp_path / "out.json").tensor_parallel, ranks[1])
    blocks = blocks_of_one_rank(planned.module, Degrees(2, ranks[1], expert=2 if "--ep" in options else 1), cuts)
    assert found["numel"] == sum(param.numel() for block in blocks for param in block.params)


@pytest.mark.parametrize(
    ("model", "extra", "options", "way_out"),
    [
        ({**MIXTRAL, "num_local_experts": 4}, {}, ["--ep", 8], r"Use one of \[1, 2, 4\]"),
        (LLAMA, {}, ["--tp", 2, "--pp", 2], "only one of"),
        (LLAMA, {"tensor_parallel": {"autotp_size": 2}}, ["--pp", 2], "only one of"),
        (LLAMA, {}, ["--sp", 2, "--pp", 2], "only one of"),
        (LLAMA, {}, ["--tp", 2, "--sp", 2], "only one of"),
        (LLAMA, {}, ["--tp", 8], r"Use one of \[1, 2, 4\]"),
        (LLAMA, {}, ["--sp", 8], r"Use one of \[1, 2, 4\]"),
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
    blocks = blocks_of_one_rank(load_model("10M").module, Degrees(2))
    one, many, left_open = (
        Planner(blocks, {**DEFAULT_CONFIG, "gradient_accumulation_steps": steps}, Degrees(2)).row(_CHOICES[2]).costs
        for steps in (1, 8, "auto")
    )
    assert one.state < many.state == left_open.state


def offered_and_accepted(extra, folder):
    raw, degrees = {**DEFAULT_CONFIG, "log_level": "warning", **extra}, Degrees(dist.get_world_size())
    planner = Planner(blocks_of_one_rank(TinyModel(), degrees), raw, degrees, str(folder))
    accepted = []
    for choice in _CHOICES:
        job = replace(Job(), optimizer=lambda model: None, extra=planner._config_for(choice))
        try:
            engine = job.start(choice.stage)
        except (ConfigError, UnsupportedError):
            continue
        train(engine, job, steps=[0])
        engine.destroy()
        accepted.append(choice)
    return [row.choice for row in planner.rows(Limits())], accepted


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
