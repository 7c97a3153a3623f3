"""A transformers model on the meta device gets its folder's weights, of which each rank reads only its own."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import dsbackend
from dsbackend import parallel
from dsbackend.checkpoint.huggingface.lazy import LazyTensor
from dsbackend.checkpoint.job.consolidation import full_state_dict
from dsbackend.device.node import kernel_figure
from dsbackend.pipe import from_causal_lm
from dsbackend.sharding.layout import Box
from tests.support import parallel_jobs as jobs
from tests.support.families import on_meta, padded_batch, tiny_config, tiny_model
from tests.support.ranks import DEVICE, Ranks, run_on_ranks


def start(model, stage=3, **config):
    config = jobs.config_for(stage, **config)
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    return dsbackend.initialize(model=model, optimizer=jobs.sgd(model), config=config)[0]


def logits_of(model):
    with torch.no_grad():
        return model(**{name: each.to(DEVICE) for name, each in padded_batch(0)[0].items()}).logits.cpu()


def load(family, settings, folder):
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **settings))
    engine = start(model.eval(), dsbackend={"pretrained_path": str(folder)})
    return full_state_dict(model, engine.mesh), logits_of(engine)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {}),  # Renamed keys, and experts that are stacked and fused.
        ("gemma2", {"tie_word_embeddings": True}),  # A second computed buffer.
        pytest.param("deepseek_v3", {}, marks=pytest.mark.slow),  # A stored buffer.
        pytest.param("sarvam_moe", {}, marks=pytest.mark.slow),  # A conversion that needs the full tensors.
    ],
)
def test_it_becomes_the_saved_model(family, settings, tmp_path):
    model = tiny_model(family, **settings).eval()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    weights, logits = run_on_ranks(load, family, settings, tmp_path)[0]
    torch.testing.assert_close([dict(weights), logits], [dict(model.state_dict()), logits_of(model.to(DEVICE))])


class InMemory(LazyTensor):
    def __init__(self, values):
        self.shape, self.values = tuple(values.shape), values

    def read_into(self, out, box):
        out.copy_(self.values[box.slices()])


def test_any_box_of_a_lazy_conversion_is_that_of_the_real_one():
    def convert(parts):
        fused = torch.cat([torch.stack(parts[:2], dim=0), torch.stack(parts[2:], dim=0)], dim=-2)
        return torch.chunk(torch.transpose(fused, dim0=1, dim1=2).contiguous(), 4, dim=2)[1]

    parts = list(torch.randn(4, 5, 6))
    wanted, lazy = convert(parts), convert([InMemory(part) for part in parts])
    assert lazy.shape == wanted.shape
    for box in (Box.full(wanted.shape), Box((1, 2, 1), (1, 3, 2))):
        lazy.read_into(found := torch.empty(box.sizes), box)
        assert torch.equal(found, wanted[box.slices()])


def adapt(folder, stage):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(on_meta(folder), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    engine = start(model.eval(), stage, tensor_parallel={"autotp_size": 2})
    logits = logits_of(engine)
    weights = full_state_dict(model, engine.mesh)
    parallel.use_mpu(None)
    return logits, [values.abs().max().item() for name, values in (weights or {}).items() if "lora_A" in name]


@pytest.mark.parametrize("stage", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_frozen_base_is_read_and_its_adapters_are_initialized(stage, tmp_path):
    model = tiny_model("llama").eval()
    model.save_pretrained(tmp_path)
    logits, largest = run_on_ranks(adapt, tmp_path, stage)[0]
    torch.testing.assert_close(logits, logits_of(model.to(DEVICE)))
    assert len(largest) == 4
    assert all(0 < value <= 32**-0.5 for value in largest)


def train_both_ways(folder, make_optimizer):
    from transformers import AutoModelForCausalLM

    results = []
    for model in (on_meta(folder), AutoModelForCausalLM.from_pretrained(folder).train()):
        config = jobs.config_for(3, bf16={"enabled": True}, gradient_accumulation_steps=1)
        engine = dsbackend.initialize(model=model, optimizer=make_optimizer(model.parameters()), config=config)[0]
        inputs, labels = padded_batch(0)
        engine.backward(engine(inputs["input_ids"].to(DEVICE), labels=labels.to(DEVICE)).loss)
        engine.step()
        results.append(dict(full_state_dict(model, engine.mesh) or {}))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make_optimizer", [torch.optim.AdamW, partial(torch.optim.Adagrad, initial_accumulator_value=0.1)]
)
def test_it_trains_as_the_loaded_model_does(make_optimizer, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    run_on_ranks(train_both_ways, tmp_path, make_optimizer)


def classify(folder):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder))
    return full_state_dict(model, start(model).mesh)


def test_a_new_head_is_initialized(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    weights = dict(run_on_ranks(classify, tmp_path)[0])
    assert 0.05 < weights.pop("score.weight").std() < 0.2  # The config's initializer_range is 0.1.
    torch.testing.assert_close(weights, model.model.state_dict(prefix="model."))


def refusal(folder, **settings):
    return jobs.refusal(lambda: start(on_meta(folder, **settings)))


def test_a_folder_that_does_not_fit_is_refused(tmp_path):
    def check(text, **settings):
        assert all(text in message for message in run_on_ranks(refusal, tmp_path, **settings))

    tiny_model("mixtral").save_pretrained(tmp_path)
    check("has the shape [67, 32]", vocab_size=70)
    check("has no weights for", num_hidden_layers=5)
    file = tmp_path / "model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if ".experts.1." not in name}, file)
    check("has the shape [3, 48, 32]")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    check("are quantized")
    file.unlink()
    check("has no model.safetensors")


LARGE = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 16, "vocab_size": 16384, "head_dim": 128}
LAYOUTS = {
    "stage 3": (1, 3, {}),
    "tensor and experts": (1, 0, {"tensor_parallel": {"autotp_size": 2}, "expert_parallel": {"enabled": True}}),
    "pipeline, experts and stage 3": (2, 3, {"expert_parallel": {"enabled": True}}),
}


def measure_load(folder, layout):
    """The rise of the peak resident memory while a model loads, and the bytes of the weights that the rank keeps."""
    num_stages, stage, config = LAYOUTS[layout]
    config = json.loads(json.dumps(config))
    config.get("expert_parallel", {})["autoep_size"] = 4 // num_stages
    model = on_meta(folder)
    before = kernel_figure("/proc/self/status", "VmRSS")
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    model = from_causal_lm(model, num_stages=num_stages) if num_stages > 1 else model
    engine = dsbackend.initialize(model=model.requires_grad_(False), config=jobs.config_for(stage, **config))[0]
    peak = kernel_figure("/proc/self/status", "VmHWM") - before
    share = sum(getattr(param, "ds_tensor", param).nbytes for param in model.parameters())
    engine.destroy()
    parallel.use_mpu(None)
    return peak, share


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_ranks_peak_memory_is_its_share_and_the_largest_tensor(layout, tmp_path):
    model = tiny_model("qwen3_moe", **LARGE)
    model.save_pretrained(tmp_path / "large")
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "tiny")
    total = sum(param.nbytes for param in model.parameters())
    largest = max(param.nbytes for param in model.parameters())
    with Ranks(4, device="cpu") as ranks:
        ranks.run(measure_load, tmp_path / "tiny", layout)  # This imports the code, which takes memory too.
        for peak, share in ranks.run(measure_load, tmp_path / "large", layout):
            print(f"{layout}: peak {peak >> 20}, share {share >> 20}, largest {largest >> 20} of {total >> 20} MiB")
            assert share < 0.45 * total
            assert peak <= share + largest
