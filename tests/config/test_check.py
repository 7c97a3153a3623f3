"""`dsbackend check`, the JSON Schema and the generated reference."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from dsbackend.cli import main
from dsbackend.config import load_config, reference

PAGE = Path(__file__).parents[2] / "docs" / "config.md"
TRAINER_CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "fp16": {"enabled": "auto", "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "max_live_parameters": 1e9, "cpu_offload": True},
    "checkpoint": {"tag_validation": "Warn"},
    "communication_data_type": "fp32",
    "amp": {"enabled": False},
    "steps_per_pirnt": 5,
}
FOR_TEN_RANKS = {"train_batch_size": 80, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}


@pytest.fixture
def check(tmp_path):
    def run(raw, *options):
        path = tmp_path / "ds.json"
        path.write_text(json.dumps(raw))
        return CliRunner().invoke(main, ["check", str(path), *options])

    return run


def test_every_key_gets_a_line(check):
    result = check(TRAINER_CONFIG)
    assert result.exit_code == 0, result.output
    for line in [
        r"zero_optimization.stage +3 +honoured",
        r"zero_optimization.overlap_comm +true +no effect",
        r'optimizer.params.lr +"auto" +auto',
        r"fp16.hysteresis +2 +off +fp16 is off unless the client",
        r"steps_per_pirnt +5 +ignored",
        r"Warning: .*steps_per_pirnt.*steps_per_print",
        r"Batch sizes are left to the client",
    ]:
        assert re.search(f"^{line}", result.output, re.MULTILINE), line


def test_three_batch_sizes_imply_the_number_of_ranks(check):
    result = check(FOR_TEN_RANKS)
    assert result.exit_code == 0
    assert "data-parallel ranks 10" in result.output
    assert check({**FOR_TEN_RANKS, "sequence_parallel_size": 2}, "--world-size", "20").exit_code == 0


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        ({}, ["--world-size", "4"], "Set train_batch_size to 32"),
        ({"train_batch_size": 81}, [], "Set train_batch_size to 80"),
        ({"sequence_parallel_size": 3}, ["--world-size", "10"], "sequence_parallel_size is 3"),
        ({"data_parallel_size": 5}, ["--world-size", "10"], "data_parallel_size is 5"),
        ({"autotuning": {"enabled": True}}, [], "autotuning is switched on"),
        ({"optimizer": {"type": "OneBitAdam"}}, [], "OneBitAdam"),
        ({"scheduler": {"type": "WarmupCosine"}}, [], "WarmupCosineLR"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, [], "total_num_steps"),
    ],
)
def test_a_config_that_cannot_run_fails_with_the_file_and_the_cause(check, extra, options, cause):
    result = check({**FOR_TEN_RANKS, **extra}, *options)
    assert result.exit_code == 1
    assert re.search(f"Error: .*ds.json: .*{cause}", result.output)


def test_the_names_of_fused_kernels_are_checked(check):
    assert check({**FOR_TEN_RANKS, "dsbackend": {"fused_kernels": ["rms_norm", "cross_entropy"]}}).exit_code == 0
    result = check({**FOR_TEN_RANKS, "dsbackend": {"fused_kernels": ["rmsnorm"]}})
    assert result.exit_code == 1
    assert re.search("ds.json: .*'rmsnorm'.*rms_norm", result.output)


def test_the_schema_accepts_a_real_config_and_catches_mistakes():
    schema = json.loads(CliRunner().invoke(main, ["check", "--schema"]).output)
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    validator.validate(TRAINER_CONFIG)
    assert not validator.is_valid({"bf16": {"enabeld": True}})
    assert not validator.is_valid({"train_batch_size": 0})
    assert not validator.is_valid({"zero_optimization": {"offload_param": {"device": "gpu"}}})


def test_the_reference_is_current():
    page = PAGE.read_text(encoding="utf-8")
    assert page == reference.updated(page), "Run: python -m dsbackend.config.reference docs/config.md"


def test_the_example_in_the_reference_loads():
    example = re.search(r"```json(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    assert load_config(json.loads(example)).warnings == []
