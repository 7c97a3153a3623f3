"""LLaMA-Factory's stages, through the function that its command line calls."""

from tests.frameworks import framework_jobs as jobs  # isort: skip

import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import transformers.trainer  # noqa: F401  It must not find the torchaudio below.

from tests.support.ranks import RankError

sys.modules["torchaudio"] = module_from_spec(ModuleSpec("torchaudio", None))  # It is imported, but used only for audio.
from llamafactory.train.tuner import run_exp  # noqa: E402

jobs.preload(__name__)

LORA = {"finetuning_type": "lora", "lora_rank": 4, "lora_target": "all"}
PAIRS = {"dataset": "pairs"}


@pytest.fixture
def settings(tmp_path):
    jobs.write_rows(tmp_path / "rows.jsonl", lambda i: {key: jobs.text(i + 40 * n) for n, key in enumerate("abc")})
    columns = {"prompt": "a", "query": None}
    described = {
        "answers": {"file_name": "rows.jsonl", "columns": columns | {"response": "b"}},
        "pairs": {"file_name": "rows.jsonl", "ranking": True, "columns": columns | {"chosen": "b", "rejected": "c"}},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(described))
    data = {"dataset": "answers", "dataset_dir": str(tmp_path), "template": "default", "cache_dir": str(tmp_path)}
    model = {"model_name_or_path": jobs.save_model(tmp_path / "start"), "finetuning_type": "full"}
    return jobs.TRAINING | data | model | {"stage": "sft", "do_train": True, "output_dir": "out"}


@pytest.mark.parametrize(
    ("stage", "options"),
    [(2, {}), (3, {}), (3, LORA), (3, PAIRS | {"stage": "dpo"}), (3, PAIRS | LORA | {"stage": "rm"})],
    ids=["sft-2", "sft-3", "lora-3", "dpo-3", "reward-lora-3"],
)
def test_it_trains_and_merges(tmp_path, settings, stage, options):
    settings |= options
    out = jobs.run_job(tmp_path / "ours", run_exp, settings | {"deepspeed": jobs.write_config(tmp_path, stage)}) / "out"
    jobs.assert_same_weights(out, jobs.run_job(tmp_path / "ddp", run_exp, settings) / "out")
    jobs.assert_merge_gives(out, out / "checkpoint-4", tmp_path / "merged")
    jobs.assert_loads(tmp_path / "merged")


def test_badam_is_refused(tmp_path, settings):
    settings |= {"deepspeed": jobs.write_config(tmp_path, 3), "use_badam": True, "badam_mode": "layer"}
    with pytest.raises(RankError, match=r"BAdam .*the internals of DeepSpeed's stage 3 optimizer"):
        jobs.run_job(tmp_path / "ours", run_exp, settings)
