"""Which keys may still say "auto" when training starts."""

import pytest
from click.testing import CliRunner

from dsbackend.cli import main
from dsbackend.config import load_config
from dsbackend.config.unfilled import check_filled
from dsbackend.errors import ConfigError

BASE = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
RATE = {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}


@pytest.mark.parametrize(
    ("extra", "key"),
    [
        (RATE, "optimizer.params.lr"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0.9, "auto"]}}}, "optimizer.params.betas"),
        ({"optimizer": {"type": "auto"}}, "optimizer.type"),
        (WARMUP, "scheduler.params.warmup_num_steps"),
        ({"scheduler": "auto"}, "scheduler"),
        ({"scheduler": {"type": "auto"}}, "scheduler.type"),
        ({"bfloat16": {"enabled": "auto"}}, "bfloat16.enabled"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": False}}, "fp16.enabled"),
        ({"fp16": {"enabled": True, "loss_scale": "auto"}}, "fp16.loss_scale"),
        ({"torch_autocast": {"enabled": "auto"}}, "torch_autocast.enabled"),
        ({"gradient_accumulation_steps": "auto"}, "gradient_accumulation_steps"),
        ({"gradient_clipping": "auto"}, "gradient_clipping"),
    ],
)
def test_a_key_that_decides_the_result_is_an_error(extra, key):
    with pytest.raises(ConfigError, match=f': {key} is still "auto"'):
        check_filled(load_config(BASE | extra), has_optimizer=False, has_scheduler=False)


@pytest.mark.parametrize(
    ("extra", "is_programs_own"),
    [
        ({"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": "auto"}}, False),
        ({"train_batch_size": "auto", "steps_per_print": "auto", "amp": {"enabled": "auto"}}, False),
        ({"train_batch_size": 8, "gradient_accumulation_steps": "auto"}, False),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": "auto", "loss_scale": "auto"}}, False),
        ({"fp16": {"enabled": False, "loss_scale": "auto"}}, False),
        (RATE | WARMUP, True),
        ({"optimizer": None, "gradient_clipping": "auto", "bf16": {"enabled": "auto"}, **WARMUP}, False),
    ],
)
def test_any_other_takes_its_default(extra, is_programs_own):
    config = load_config(BASE | extra)
    check_filled(config, has_optimizer=is_programs_own, has_scheduler=is_programs_own)
    assert config.auto_keys


def test_check_passes_and_lists_what_a_client_must_fill_in(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"train_batch_size": "auto", "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}')
    result = CliRunner().invoke(main, ["check", str(path)])
    assert result.exit_code == 0 and "must fill in gradient_clipping, bf16.enabled." in result.output
