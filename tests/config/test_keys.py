"""What each kind of key does: spellings, "auto", unknown keys, tuning and refusals."""

from functools import reduce
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from dsbackend.config import Config, load_config
from dsbackend.config.section import Status, all_keys
from dsbackend.errors import ConfigError, UnsupportedError

KEYS = dict(all_keys(Config))
ZERO = "zero_optimization"


def nested(dotted, value):
    return reduce(lambda inner, name: {name: inner}, reversed(dotted.split(".")), value)


def read(config, dotted):
    return reduce(getattr, dotted.split("."), config)


def test_defaults_are_deepspeeds():
    config = load_config({})
    assert (config.gradient_clipping, config.model_dtype, config.steps_per_print) == (1.0, "float32", None)
    assert (config.optimizer, config.scheduler) == (None, None)
    assert config.zero_optimization.offload_optimizer.device == "none"
    assert config.zero_optimization.offload_optimizer.pin_memory


def test_a_config_is_frozen():
    with pytest.raises(ValidationError):
        load_config({}).fp16.enabled = True


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        (f"{ZERO}.reduce_bucket_size", 5e8, 500_000_000),
        (f"{ZERO}.reduce_bucket_size", "5e8", 500_000_000),
        (f"{ZERO}.sub_group_size", 1e20, 10**20),
        (f"{ZERO}.stage", "2", 2),
        (f"{ZERO}.offload_param.device", "CPU", "cpu"),
        (f"{ZERO}.offload_param.nvme_path", Path("/nvme"), "/nvme"),
        (f"{ZERO}.leaf_module.classes", "Block", ["Block"]),
        ("wall_clock_breakdown", "false", False),
        ("steps_per_print", float("inf"), None),
        ("steps_per_print", "Infinity,", None),
        ("gradient_clipping", "0.5", 0.5),
        ("gradient_clipping", float("inf"), 0.0),
        ("communication_data_type", "FP32", "float32"),
        ("torch_autocast.dtype", "torch.bfloat16", "bfloat16"),
        ("data_types.grad_accum_dtype", "half", "float16"),
        ("checkpoint.tag_validation", "Fail", "fail"),
        ("activation_checkpointing.cpu_checkpointing", None, False),
        ("dsbackend.offload", "auto", "auto"),
        ("dsbackend.offload_budget", "1.5 GiB", 3 * 2**29),
        ("dsbackend.offload_budget", "40GB", 40 * 10**9),
        ("dsbackend.offload_budget", 4e10, 40 * 10**9),
        ("dsbackend.fused_kernels", "true", True),
        ("dsbackend.fused_kernels", ["rms_norm"], ["rms_norm"]),
    ],
)
def test_values_read_as_people_mean_them(key, written, meant):
    config = load_config(nested(key, written))
    assert read(config, key) == meant
    assert type(read(config, key)) is type(meant)
    assert (config.warnings, config.auto_keys) == ([], [])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{ZERO}.stage", 4, "is 4. It should be 0, 1, 2 or 3."),
        (f"{ZERO}.max_live_parameters", 1.5, "is 1.5. It should be a whole number."),
        (f"{ZERO}.offload_param.device", "gpu", 'is "gpu". It should be "none", "cpu" or "nvme".'),
        (f"{ZERO}.offload_optimizer.ratio", 2, "is 2. It should be less than or equal to 1."),
        (f"{ZERO}.offload_optimizer", "cpu", 'is "cpu". It should be a section, such as {"device": ...}.'),
        (f"{ZERO}.leaf_module.names", [1], "is [1]. Each item should be text in quotes."),
        (f"{ZERO}.cpu_offload", "cpu", 'is "cpu". It should be true or false.'),
        ("train_batch_size", 0, "is 0. It should be greater than 0."),
        ("train_batch_size", True, "is true. It should be a number."),
        ("train_batch_size", "1,024", 'is "1,024". It should be a whole number.'),
        ("train_batch_size", "AUTO", 'is "AUTO". It should be a whole number, or exactly "auto"'),
        ("gradient_clipping", None, "is null. It should be a number, or 0 for no clipping."),
        ("gradient_clipping", float("nan"), "is NaN. It should be a number, or 0 for no clipping."),
        ("bfloat16.enabled", "maybe", 'is "maybe". It should be true or false.'),
        ("bf16", True, 'is true. It should be a section, such as {"enabled": true}.'),
        ("communication_data_type", "int8", 'is "int8". It should be "fp32", "fp16" or "bf16".'),
        ("dsbackend.offload_budget", "1,5GiB", 'is "1,5GiB". It should be a number of bytes'),
        ("dsbackend.fused_kernels", 7, "is 7. It should be true, false or a list of kernel names."),
    ],
)
def test_a_bad_value_is_named_with_what_would_be_right(key, value, message):
    with pytest.raises(ConfigError) as error:
        load_config(nested(key, value))
    assert str(error.value).startswith(f"config dict: {key} {message}")


def test_all_faults_are_reported_at_once():
    with pytest.raises(ConfigError, match=r"(?s)3 problems.*enabeld.*train_batch_size.*stage"):
        load_config({"bf16": {"enabeld": True}, "train_batch_size": -1, ZERO: {"stage": 9}})


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "one dtype"),
        ({"fp16": {"enabled": True, "loss_scale_window": 0}}, "loss_scale_window is 0"),
        ({"bf16": {"enabled": True, "bf16_optimizer_states": True}}, "needs bf16.bf16_master_weights_and_grads"),
        ({"bf16": {"enabled": True}, "data_types": {"param_dtype": "fp16"}}, "make the model bfloat16"),
        ({ZERO: {"stage": 2, "offload_optimizer": {"device": "nvme"}}}, "Set .*nvme_path"),
        ({ZERO: {"cpu_offload": True, "offload_optimizer": {"device": "none"}}}, "cpu_offload, which sets the same"),
        ({ZERO: {"stage3_max_reuse_distance": 1, "max_reuse_distance": 2}}, "Keep one"),
    ],
)
def test_keys_that_contradict_each_other(raw, message):
    with pytest.raises(ConfigError, match=message):
        load_config(raw)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"bfloat16": {"enabled": True}}, {"bf16": {"enabled": True}}),
        ({ZERO: True}, {ZERO: {"stage": 1}}),
        ({ZERO: False}, {}),
        ({ZERO: {"cpu_offload": True}}, nested(f"{ZERO}.offload_optimizer.device", "cpu")),
        ({ZERO: {"cpu_offload": False, "cpu_offload_param": True}}, nested(f"{ZERO}.offload_param.device", "cpu")),
        ({ZERO: {"max_live_parameters": 7}}, {ZERO: {"stage3_max_live_parameters": 7}}),
        (
            {ZERO: {"stage3_gather_fp16_weights_on_model_save": True}},
            {ZERO: {"stage3_gather_16bit_weights_on_model_save": True}},
        ),
    ],
)
def test_old_spellings(old, new):
    assert load_config(old).model_dump() == load_config(new).model_dump()


def test_auto_anywhere_gives_the_default_and_is_listed():
    defaults = load_config({}).model_dump()
    for name, key in KEYS.items():
        config = load_config(nested(name, "auto"))
        if not key.auto_is_value:
            assert (config.auto_keys, config.warnings) == ([name], [])
            assert config.model_dump() == defaults


def test_constructor_arguments_lose_auto_and_quotes():
    params = {"lr": "auto", "betas": ["0.9", 0.99], "eps": "1e-8", "torch_adam": "false", "ns_method": "gram"}
    config = load_config({"optimizer": {"type": "Adam", "params": params}, "scheduler": {"type": "WarmupLR"}})
    assert config.optimizer.params == {"betas": [0.9, 0.99], "eps": 1e-8, "torch_adam": False, "ns_method": "gram"}
    assert config.scheduler.params == {}
    assert config.auto_keys == ["optimizer.params.lr"]


@pytest.mark.parametrize(
    ("raw", "warning"),
    [
        ({"steps_per_pirnt": 5}, "steps_per_pirnt is not a known key and is ignored. The nearest known key is steps_"),
        ({"pipeline": {"use_reentrent": True}}, "nearest known key is use_reentrant"),
        ({"stage": 3}, "belongs in zero_optimization"),
        ({f"{ZERO}.reduce_bucket_size": 0.9}, "write reduce_bucket_size inside the zero_optimization section"),
        ({"fp16": {"enabled": False, "opt_level": "O2"}}, "fp16.opt_level is not a known key"),
        ({"amp": {"enabeld": True}}, "amp.enabeld is ignored. The nearest known key is enabled"),
        ({"bf16": {}, "bfloat16": {"enabled": True}}, "bfloat16 is ignored, because bf16 is there too"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer is ignored"),
        ({"gradient_clipping": -1}, "read as no clipping"),
        ({"gradient_clipping": True}, "read as a limit of 1.0"),
        ({"tensorboard": {"enabled": True, "output_path": "logs,"}}, "The comma is part of it"),
    ],
)
def test_what_is_ignored_or_doubtful_draws_one_warning(raw, warning):
    (line,) = load_config(raw).warnings
    assert warning in line


def test_an_unknown_key_in_a_strict_section_is_an_error():
    with pytest.raises(ConfigError, match=r"reduce_buckit_size .* nearest known key is reduce_bucket_size"):
        load_config({ZERO: {"reduce_buckit_size": 1000}})


def test_comment_keys_pass_in_silence():
    assert load_config({"_comment": "for two cards", "$schema": "schema.json"}).warnings == []


def test_a_flood_of_unknown_keys_is_refused():
    with pytest.raises(ConfigError, match="over 200 unknown keys"):
        load_config({"pipeline": {str(index): 0 for index in range(10_000)}})


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        ("amp", {"enabled": "true"}, {"enabled": False, "opt_level": "O2"}),
        ("amp", True, {"enabled": "auto"}),
        ("sparse_attention", {"mode": "fixed"}, None),
        ("compression_training", nested("a.shared.enabled", True), nested("a.shared.enabled", False)),
        (f"{ZERO}.zenflow", {}, {"enabled": False}),
        ("data_efficiency", {"enabled": True}, {"enabled": False}),
    ],
)
def test_a_missing_feature_is_refused_only_when_switched_on(key, on, off):
    with pytest.raises(UnsupportedError, match=f"{key} is .* lacks this feature"):
        load_config(nested(key, on))
    assert load_config(nested(key, off)).warnings == []


def test_no_default_is_refused():
    assert not [name for name, key in KEYS.items() if key.status is Status.REFUSED and key.default]


def test_keys_without_effect():
    zero = {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 9, "max_live_parameters": 9}
    config = load_config({ZERO: zero, "fp16": {"enabled": False, "hysteresis": 3}})
    assert config.keys_without_effect == [f"{ZERO}.overlap_comm", f"{ZERO}.max_live_parameters"]


def test_a_config_as_accelerate_sends_it():
    no_offload = {"device": "none", "nvme_path": None}
    zero = {"stage": 2, "offload_optimizer": no_offload, "offload_param": no_offload}
    off = {"enabled": False}
    config = load_config({ZERO: zero, "steps_per_print": float("inf"), "fp16": {**off, "auto_cast": True}, "bf16": off})
    assert (config.warnings, config.keys_without_effect, config.model_dtype) == ([], [], "float32")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["enabled", "type", "x"]), inner),
    max_leaves=3,
)


@given(st.sampled_from(sorted(KEYS)), JSON)
def test_any_value_loads_or_is_refused_by_its_key(key, value):
    try:
        config = load_config(nested(key, value))
    except (ConfigError, UnsupportedError) as error:
        assert key in str(error)
    else:
        assert all(entry.key.startswith(key) for entry in config.effects)
