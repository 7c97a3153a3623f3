"""`quantization.subchannel` in an engine, and models that torchao has converted."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import dsbackend
from dsbackend.checkpoint.job.consolidation import full_state_dict
from dsbackend.config import load_config
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError
from dsbackend.patching.forwards import list_patches
from dsbackend.zero.bucket import slot_of
from dsbackend.zero.fp8_weights import Fp8Weights
from tests.blocks.jobs import (
    FP8,
    FP8_ERROR,
    build,
    error_of_update,
    logged_warnings,
    sgd,
    start,
    train,
    train_plain,
    transformed,
)
from tests.support.ranks import run_on_gpu, run_on_ranks

LENGTHS = [9] * 3


def subchannel(**keys):
    return {"quantization": {"subchannel": {"enabled": True, **keys}}}


def converted_names(model, **keys):
    return {name.rpartition("layers.")[2] for name in list_patches(transformed(model, subchannel(**keys)))}


def test_patterns_choose_the_layers_and_the_head_and_adapters_stay_as_they_are():
    assert len(converted_names(build())) == 3 * 7
    patterns = {"modules": "*.1.mlp.*_proj", "exclude_modules": ["*.up_proj"]}
    assert converted_names(build(), **patterns) == {"1.mlp.gate_proj", "1.mlp.down_proj"}
    assert converted_names(build(lora=True), **patterns) == {"1.mlp.gate_proj.base_layer", "1.mlp.down_proj.base_layer"}


def test_experts_that_stay_as_they_are_get_a_warning():
    for keys, count in (({}, 1), ({"exclude_modules": "*experts"}, 0)):
        with logged_warnings() as warnings:
            converted_names(build("mixtral"), **keys)
        assert sum("leaves the experts" in warning for warning in warnings) == count


def test_a_weight_to_which_lora_adds_is_gathered_exactly():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(target_modules=["k_proj"], target_parameters=["q_proj.weight"])
    attention = transformed(get_peft_model(build(), lora), FP8).model.model.layers[0].self_attn
    weights = [layer.base_layer.weight for layer in (attention.q_proj, attention.k_proj)]
    assert [Fp8Weights().accepts(weight, SimpleNamespace(stage=3)) for weight in weights] == [False, True]


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"subchannel.modules is .*no nn.Linear"):
        converted_names(build(), modules=["q_proj"])
    without_torchao = mock.patch("dsbackend.fp8.transform.find_spec", return_value=None)
    with without_torchao, pytest.raises(ConfigError, match="pip install torchao"):
        converted_names(build())
    for recipe in (
        {"block_size": 48},
        {"format": "fp4"},
        {"hadamard_size": 16},
        {"block_size": 32, "hadamard_size": 6},
    ):
        with pytest.raises(ConfigError, match=r"quantization\.subchannel\.dw"):
            load_config({"train_batch_size": 1, **subchannel(dw=recipe)})


def convert_with_torchao(model, wraps=False):
    """With our default recipe."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True, enable_fsdp_float8_all_gather=wraps)
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: "lora_" not in name and "lm_head" not in name
    )


def train_fp8(stage, lora):
    return train(start(build(lora=lora), stage, FP8), LENGTHS), train_plain(
        convert_with_torchao(build(lora=lora)), LENGTHS
    )


@pytest.mark.parametrize(
    ("stage", "lora"),
    [
        (1, True),
        (3, False),
        *(pytest.param(*job, marks=pytest.mark.slow) for job in [(0, False), (2, False), (3, True)]),
    ],
)
def test_every_stage_trains_as_torchao_does_in_one_process(stage, lora):
    for got, wanted in run_on_ranks(train_fp8, stage, lora):
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=0)  # A last bit may tip a rounding to FP8.


def train_from_zero_init(is_converted):
    model = build()
    dsbackend.zero.Init(module=model, dtype=torch.float32)
    engine = start(convert_with_torchao(model, wraps=True), 3) if is_converted else start(model, 3, FP8)
    return train(engine, LENGTHS), train_plain(convert_with_torchao(build()), LENGTHS)


@pytest.mark.slow
@pytest.mark.parametrize("is_converted", [False, True])
def test_a_model_that_is_already_sharded_trains_alike(is_converted):
    for got, wanted in run_on_ranks(train_from_zero_init, is_converted):
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=0)


def gathered_bytes(sections):
    engine = start(build(tie_word_embeddings=True).bfloat16(), 3, {"bf16": {"enabled": True}, **sections})
    with mock.patch.object(Group, "all_gather", autospec=True, side_effect=Group.all_gather) as all_gather:
        train(engine, [9])
    names = {
        name for name, param in engine.module.named_parameters() if isinstance(slot_of(param).bucket.format, Fp8Weights)
    }
    return sum(call.args[1].nbytes for call in all_gather.call_args_list if "layers" in call.args[3]), names


def test_stage_3_gathers_as_fp8_only_what_is_read_as_that():
    plain, _ = run_on_ranks(gathered_bytes, {})[0]
    sent, names = run_on_ranks(gathered_bytes, subchannel(exclude_modules=[]))[0]
    assert sent / plain == pytest.approx(132 / 256, abs=0.01)
    assert len(names) == 3 * 7  # The head is the embedding too.
    assert run_on_ranks(gathered_bytes, subchannel(dx={"format": "none"}))[0] == (plain, set())


def save_and_load_without(folder):
    engine = start(build(), 3, FP8, recompute="selective")
    train(engine, LENGTHS)
    engine.save_checkpoint(folder)
    loaded = start(build(), 0)
    loaded.load_checkpoint(folder)
    wanted = convert_with_torchao(build())
    train_plain(wanted, LENGTHS)
    return loaded.module.state_dict(), wanted.state_dict()


def test_a_checkpoint_has_the_exact_weights_and_loads_without_the_section(tmp_path):
    got, wanted = run_on_ranks(save_and_load_without, str(tmp_path))[0]
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3)  # Rounded to FP8, they would be off by up to 0.016.


def train_parallel(family, sections):
    """Each rank has scales of its own, so there is no exact oracle."""
    before, after, model = (build(family, initializer_range=0.02) for _ in range(3))
    engine = start(model, 3, sections | subchannel(modules="*mlp*"))
    train(engine, LENGTHS[:1])
    train_plain(after, LENGTHS[:1])
    states = (full_state_dict(model, engine.mesh), before.state_dict(), after.state_dict())
    return [
        ((got - wanted).norm() / (wanted - first).norm()).item()
        for got, first, wanted in (
            [state[name] for state in states] for name in states[0] or () if "_proj" in name and "mlp" in name
        )
    ]


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"tensor_parallel": {"autotp_size": 2}}),
        ("mixtral", {"expert_parallel": {"enabled": True, "autoep_size": 2}}),
    ],
)
def test_parallel_layers_and_experts_are_quantized(family, sections):
    errors = run_on_ranks(train_parallel, family, sections)[0]
    assert min(errors) > 0.01 and max(errors) < FP8_ERROR


def train_converted(stage, optimizer_comes):
    """Accelerate converts a model after its optimizer has been made, and wraps the weights by default."""
    from accelerate.utils import convert_model_to_fp8_ao
    from torchao.float8 import Float8LinearConfig

    def convert(model):
        convert_model_to_fp8_ao(model, Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))
        return model

    model = build()
    optimizer = sgd(model)
    convert(model)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "zero_optimization": {"stage": stage}}
    optimizer = optimizer if optimizer_comes == "first" else sgd(model)
    engine = dsbackend.initialize(model=model, optimizer=optimizer, config=config)[0]
    return train(engine, LENGTHS), train_plain(convert(build()), LENGTHS)


@pytest.mark.parametrize(("stage", "optimizer_comes"), [(2, "last"), (3, "first")])
def test_a_model_that_accelerate_converted_trains_as_in_one_process(stage, optimizer_comes):
    for got, wanted in run_on_ranks(train_converted, stage, optimizer_comes):
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=0)
        assert wanted[-1] < 0.97 * wanted[0]


def train_in_bf16():
    make_model = partial(build, initializer_range=0.02, num_hidden_layers=1)
    return error_of_update(start(make_model(), 3, {"bf16": {"enabled": True}, **FP8}), make_model, [9, 16])


@pytest.mark.gpu
def test_fp8_gathers_and_products_on_a_gpu_train_like_fp32():
    assert max(run_on_gpu(train_in_bf16)) < FP8_ERROR
