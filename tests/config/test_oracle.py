"""Every key of the real DeepSpeed's strict sections is known to us, and an honoured one has the same default."""

import importlib.util
import json
import subprocess
import sys

import pytest

from dsbackend.config import Config, load_config
from dsbackend.config.section import Status, all_keys

# In a process of its own, so that the real package never meets the import redirect.
DUMP_DEFAULTS = """
import json
from deepspeed.runtime.config import DeepSpeedConfig

offload = {"offload_optimizer": {}, "offload_param": {}}
config = DeepSpeedConfig({"train_batch_size": 1, "zero_optimization": offload})
zero, monitors = config.zero_config, config.monitor_config
sections = {
    "zero_optimization": zero, "fp16": config.float16_config, "bf16": config.bfloat16_config,
    "zero_optimization.offload_optimizer": zero.offload_optimizer,
    "zero_optimization.offload_param": zero.offload_param,
    "compile": config.compile_config, "tensor_parallel": config.tensor_parallel_config,
    "tensorboard": monitors.tensorboard, "csv_monitor": monitors.csv_monitor, "wandb": monitors.wandb,
}
defaults = {
    prefix: {field.alias or name: getattr(section, name) for name, field in type(section).model_fields.items()}
    for prefix, section in sections.items()
}
print(json.dumps(defaults, default=lambda value: None))
"""


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs the real DeepSpeed")
def test_keys_and_defaults_match_deepspeed():
    result = subprocess.run([sys.executable, "-c", DUMP_DEFAULTS], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    ours = dict(all_keys(Config))

    for prefix, defaults in json.loads(result.stdout.splitlines()[-1]).items():
        raw = defaults
        for name in reversed(prefix.split(".")):
            raw = {name: raw}
        assert load_config(raw).warnings == []

        for name, default in defaults.items():
            key = ours.get(f"{prefix}.{name}")
            if key and key.status is Status.HONOURED and not key.section:
                assert key.default == default, f"{prefix}.{name}"
