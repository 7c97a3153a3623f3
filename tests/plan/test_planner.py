"""The planner against live engines, and its command."""

import gc
import json
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from dsbackend.cli import main
from dsbackend.config import load_config
from dsbackend.errors import ConfigError
from dsbackend.offload.disk import SwapFile
from dsbackend.plan import estimators
from dsbackend.plan.hardware import KNOWN
from dsbackend.plan.job import DEFAULT_CONFIG, Choice, Layout, with_zero
from dsbackend.plan.job import Job as PlannedJob
from dsbackend.plan.layer_costs import layer_cost
from dsbackend.plan.models import Model, load_model
from dsbackend.plan.parallelism import Degrees
from dsbackend.plan.parts import Parts
from dsbackend.plan.pricing import Pricer
from dsbackend.plan.request import Request
from dsbackend.zero.local_sums import LocalSum
from dsbackend_kernels import use_backend
from tests.support.gpu_standin import checker
from tests.support.jobs import Job, cross_entropy, train
from tests.support.ranks import run_on_redirected_ranks, run_on_standin

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 100,
}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_key_value_heads": 4}


def folder_of(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def planned(model, choice, config=DEFAULT_CONFIG, steps=1, **degrees):
    """ZeRO's memory and traffic."""
    degrees = Degrees(**degrees)
    job = PlannedJob(config, KNOWN["h100"], degrees.gpus, sequence=0)
    return Pricer(job, Parts(model, job.config)).zero_costs(Layout(degrees, choice, 1, steps))


def wide_model():
    layers = [torch.nn.Sequential(torch.nn.Linear(200, 301), torch.nn.Linear(301, 200)) for _ in range(3)]
    return torch.nn.Sequential(torch.nn.Embedding(19, 200), *layers, torch.nn.Linear(200, 19))


def live_storages():
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
    # The placeholder of a sharded gradient reports a storage of the full size, but has no memory.
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and type(tensor.grad) in (torch.Tensor, LocalSum)]
    return {tensor.untyped_storage()._cdata: tensor for tensor in tensors if not tensor.is_meta}


@use_backend("reference")  # Triton's interpreter would take seconds over a model of this size.
def measure(job, choice, folder):
    """Every live tensor counts, wherever the engine keeps it. At stage 1 the peak is before the last backward."""
    from dsbackend.distributed import group as transport

    config = job.config(choice.stage)
    sizes, traffic = planned(Model.of(wide_model()), choice, config, job.accumulation, gpus=2)
    want = sizes._asdict() | {"network_traffic": traffic.network, "bus_traffic": traffic.bus}
    job = replace(job, zero=with_zero(config, choice, str(folder))["zero_optimization"])
    gc.freeze()  # What exists so far is then neither listed nor scanned.
    try:
        engine = job.start(choice.stage)
        train(engine, job, steps=[0])
        memory, sent = engine.runtime.memory, []
        checker.reset()
        transport.listeners.append(
            lambda kind, nbytes, *_: sent.append(nbytes * (2 if kind == "all_reduce" else 1) / 2)
        )
        for slot in range(job.accumulation):
            engine.backward(cross_entropy(engine, 1, slot))
            if slot == 0:
                memory.wait_for_copies()
                sizes = [(t.is_cpu, t.untyped_storage().nbytes()) for t in live_storages().values()]
            engine.step()
        transport.listeners.pop()
    finally:
        gc.unfreeze()
    got = {
        "state": sum(nbytes for is_on_host, nbytes in sizes if not is_on_host),
        "network_traffic": sum(sent),
        "bus_traffic": checker.counts["H2D bytes"] + checker.counts["D2H bytes"],
    }
    if choice.optimizer == "nvme":
        got["disk"] = SwapFile.of(folder).reserved
    else:
        got["host"] = sum(nbytes for is_on_host, nbytes in sizes if is_on_host)
    engine.destroy()
    return got, {name: want[name] for name in got}


@pytest.mark.parametrize(
    ("accumulation", "extra"), [(1, {"bf16": {"enabled": True}}), (2, {"bf16": {"enabled": True}}), (2, {})]
)
@pytest.mark.parametrize(
    "choice",
    [*map(Choice, range(4)), Choice(1, "cpu"), Choice(2, "cpu", ratio=0.6), Choice(3, "cpu", "cpu"), Choice(3, "nvme")],
    ids=str,
)
def test_memory_and_traffic_are_those_of_a_live_engine(choice, accumulation, extra, tmp_path):
    job = Job(model=wide_model, accumulation=accumulation, extra=extra)
    got, want = run_on_standin(measure, job, choice, tmp_path)[0]
    assert want == pytest.approx(got, rel=0.03, abs=30_000)  # Padding to disk blocks, and a few scalars.


@pytest.mark.parametrize(
    "config",
    [LLAMA, {**LLAMA, "model_type": "qwen3", "architectures": None, "num_key_value_heads": 2}],
    ids=["llama", "qwen3"],
)
@pytest.mark.parametrize("frozen", [(), ("model.embed_tokens", "model.layers.[01]")], ids=["trained", "frozen"])
def test_activations_are_what_autograd_saves(config, frozen, tmp_path):
    search = Request(tokens=64, freeze=frozen).search(folder_of(config, tmp_path), varies_layout=False)
    planned_model = search.parts.model.module
    real, saved = type(planned_model)(planned_model.config).bfloat16(), {}
    for param, like in zip(real.parameters(), planned_model.parameters(), strict=True):
        param.requires_grad = like.requires_grad
    weights = {param.data_ptr() for param in real.parameters()}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    tokens = torch.zeros(1, 64, dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        _loss = real(tokens, labels=tokens, use_cache=False).loss
    costs = [layer_cost(search.job, search.parts, part.kind, Degrees(), 1, "none", False) for part in search.parts.row]
    wanted = sum(size for address, size in saved.items() if address not in weights)
    assert sum(cost.saved for cost in costs) == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize("degree", ["tensor", "pipeline"])
def test_model_parallelism_divides_the_state(degree):
    model = load_model("70B")
    whole, part = planned(model, Choice(0))[0].state, planned(model, Choice(0), gpus=4, **{degree: 4})[0].state
    assert whole == pytest.approx(16 * 70e9, rel=0.001)
    assert part == pytest.approx(whole / 4, rel=0.05)


def test_expert_parallelism_divides_the_experts_weights_but_not_their_sharded_state(tmp_path):
    model = load_model(folder_of(MIXTRAL, tmp_path))
    experts = sum(param.numel() for name, param in model.module.named_parameters() if "experts" in name)
    whole, part = (planned(model, Choice(1), gpus=4, expert=degree)[0].state for degree in (1, 4))
    assert whole - part == pytest.approx(2 * experts * 3 / 4, rel=0.001)


@pytest.mark.parametrize("text", ["1.3B", "1.3b", " 1300M", "1.3e9", "1,300,000,000", "1_300_000_000", "1.3 B"])
def test_a_count_is_read_as_people_write_it(text):
    assert sum(param.numel() for param in load_model(text).module.parameters()) == pytest.approx(1.3e9, rel=0.001)


def run_plan(*arguments):
    return CliRunner().invoke(main, ["plan", *map(str, arguments)])


@pytest.mark.parametrize(
    ("arguments", "zero"),
    [
        (["--gpus", 8], {"stage": 1}),
        (["--gpus", 8, "--gpu-memory", "20GiB"], {"stage": 3}),
        (["--gpu-memory", 80], {"stage": 1, "offload_optimizer": {"device": "cpu", "ratio": 0.4}}),
        (
            ["--gpu-memory", 24, "--host-memory", "32GB", "--nvme-path", "/a b"],
            {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": "/a b"}},
        ),
    ],
)
def test_the_fastest_config_that_fits_is_written(arguments, zero, tmp_path):
    result = run_plan("7B", "--gpu-memory", 80, *arguments, "--out", tmp_path / "config.json")
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "config.json").read_text())["zero_optimization"] == zero
    assert load_config(tmp_path / "config.json").zero_optimization.stage == zero["stage"]


@pytest.mark.parametrize(
    "sections",
    [
        {"bfloat16": {"enabled": "auto"}},
        {"bf16": None, "fp16": {"enabled": "auto"}},
        {"bf16": {"enabled": "auto"}, "zero_optimization": {"offload_optimizer": "auto"}, "tensor_parallel": "auto"},
    ],
    ids=str,
)
def test_every_way_to_leave_the_precision_to_a_client_is_written_as_16_bits(sections, tmp_path):
    (tmp_path / "given.json").write_text(json.dumps({"train_batch_size": "auto", **sections}))
    result = run_plan("10M", "--config", tmp_path / "given.json", "--gpus", 2, "--tp", 2)
    written = load_config(json.loads(result.output[result.output.index("{") :]))
    assert written.model_dtype == ("float16" if "fp16" in sections else "bfloat16") and not written.leaves_dtype_open
    assert f"parameters in {written.model_dtype}" in result.output


def test_a_users_config_keeps_its_other_keys(tmp_path):
    zero = {"stage": 2, "cpu_offload": True, "reduce_bucket_size": "auto"}
    given = {
        "bf16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "gradient_clipping": 0.3,
        "zero_optimization": zero,
    }
    (tmp_path / "given.json").write_text(json.dumps(given))
    output = run_plan(folder_of(LLAMA, tmp_path), "--config", tmp_path / "given.json", "--gpus", 2).output
    (own,) = [line for line in output.splitlines() if "your config" in line]
    assert own.split()[:2] == ["2", "cpu"] and "LlamaForCausalLM" in output and "bfloat16" in output
    written = json.loads(output[output.index("{") :])
    chosen = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1, "reduce_bucket_size": "auto"}}
    assert written == given | chosen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1,3B"], "decimal comma"),
        (["7"], "from 1M to 100T"),
        (["9e99"], "from 1M to 100T"),
        (["7B", "--gpus", 6, "--tp", 4], "does not divide --gpus 6"),
        (["7B", "--gpus", 2, "--ep", 2], "no experts"),
        (["7B", "--gpus", 64, "--pp", 64], "only 35 layers"),
        (["7B", "--gpus", 8, "--batch", 8, "--ep", 2], "no experts"),
        (["7B", "--gpus", 8, "--batch", 8, "--tp", 3], "--tp 3 x --pp 1 x"),
        (["7B", "--node-link", "nan"], "should be a number"),
        (["7B", "--gpu-memory", "lots"], "not a size"),
        (["7B", "--gpu-memory", 1], "Nothing fits"),
        (["7B", "--out", __file__], "exists already"),
        (["/no/such/folder"], "Cannot read the model"),
        (["--schedule", "1f1b"], "needs --pp"),
        ([], "Give a MODEL"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = run_plan(*arguments)
    assert result.exit_code in (1, 2) and message in result.output


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [("vit", [], "Give --sequence"), ("gpt2", ["--sequence", 1025], "only 1,024 positions")],
)
def test_a_length_is_not_guessed_for_images_nor_taken_beyond_learned_positions(family, options, message, tmp_path):
    folder = folder_of({"model_type": family, "num_hidden_layers": 1}, tmp_path)
    result = run_plan(folder, "--batch", 1, *options)
    assert result.exit_code == 1 and message in result.output
    assert run_plan(folder, "--batch", 1, "--sequence", 197, "--json").exit_code == 0


def test_a_tokens_experts_are_read_under_a_familys_own_name(tmp_path):
    config = {**LLAMA, "model_type": "hunyuan_v1_moe", "architectures": None, "head_dim": 16}
    assert load_model(folder_of(config | {"num_experts": 4, "moe_topk": 3}, tmp_path)).experts_per_token == 3


def test_one_gpu_gets_stage_3_only_to_offload_the_weights():
    for layout in json.loads(run_plan("1B", "--batch", 8, "--json").stdout):
        assert layout["stage"] < 3 or "offload_param" in layout["config"]["zero_optimization"]


def test_a_schedule_is_drawn():
    from dsbackend.parallel.pipeline.timeline import draw

    assert run_plan("--schedule", "1F1B", "--pp", 2, "--micro-batches", 3).output == draw("1f1b", 2, 3) + "\n"


def estimates():
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs as stage3
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs as stage2

    common = {"num_gpus_per_node": 4, "num_nodes": 2, "additional_buffer_factor": 1}
    return stage2(8e9, cpu_offload=False, **common), stage3(8e9, 1e8, cpu_offload_params=False, **common)


def test_the_estimators_follow_the_zero_papers_arithmetic():
    (host2, device2), (host3, device3, layer) = run_on_redirected_ranks(estimates)[0]
    assert host2 == 4 * 4 * 8e9  # Four ranks build the model in fp32.
    assert 0 < device2 - (2 + 16 / 8) * 8e9 < 1e9
    assert (host3, layer) == (16 * 8e9 / 2, 4e8)
    assert 0 < device3 - 2 * 8e9 / 8 < 2.5e9


def test_the_estimators_print_a_row_for_each_option(capsys):
    estimators.estimate_zero3_model_states_mem_needs_all_live(load_model("1B").module, num_gpus_per_node=2)
    estimators.estimate_zero2_model_states_mem_needs_all_cold(1e9)
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "GB |" in line]
    assert len(rows) == 8 and float(rows[-1][1].strip("GB ")) == pytest.approx(18e9 / 2**30, rel=0.01)
    with pytest.raises(ConfigError, match="largest layer"):
        estimators.estimate_zero3_model_states_mem_needs(10, 20)
