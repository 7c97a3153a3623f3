"""LLaMA-Factory's PPO. It needs TRL 0.9.6, and 0.9.3 is the last release that imports with that."""

from tests.frameworks import framework_jobs as jobs  # isort: skip

import pytest
from llamafactory.hparams import parser

from tests.frameworks.test_llama_factory import LORA, PAIRS, run_exp, settings  # noqa: F401

# This release refuses any DeepSpeed after 0.16.9, and has no setting that lifts that.
parser.check_version = lambda *args, **kwargs: None

jobs.preload(__name__)


@pytest.mark.parametrize("options", [LORA, {"reward_model_type": "full"}], ids=["lora", "full"])
def test_ppo_trains_as_without_sharding(tmp_path, settings, options):  # noqa: F811
    """DDP refuses a separate, frozen reward model, so there the oracle is stage 0."""
    oracle = {} if options is LORA else {"deepspeed": jobs.write_config(tmp_path, 0)}
    settings |= options | {"disable_gradient_checkpointing": True}  # DDP cannot train the reward model with it.
    reward = jobs.run_job(tmp_path / "reward", run_exp, settings | PAIRS | {"stage": "rm"}) / "out"
    settings |= {"stage": "ppo", "reward_model": str(reward), "max_new_tokens": 4, "max_steps": 2, "ppo_epochs": 1}
    out = jobs.run_job(tmp_path / "ours", run_exp, settings | {"deepspeed": jobs.write_config(tmp_path, 3)}) / "out"
    jobs.assert_same_weights(out, jobs.run_job(tmp_path / "oracle", run_exp, settings | oracle) / "out")
