"""The search for a layout, through the command, and its predictions against real runs."""

import json
import statistics
import time

import pytest
import torch

from benchmarks.plan import memory, published
from benchmarks.plan.running import Planned, start
from dsbackend.distributed.group import Group
from dsbackend.plan import measure
from dsbackend.plan.extras import EXTRAS
from dsbackend.plan.hardware import KNOWN, Hardware, load_hardware
from dsbackend.plan.request import Request
from dsbackend.plan.search import rank_of
from dsbackend.plan.transfers import Ranks
from tests.plan.test_planner import LLAMA, MIXTRAL, folder_of, run_plan
from tests.support.ranks import run_on_ranks

LLAMA_8B = published.MODELS["Llama 3.1 8B"]
FIXED = ["--stage", 3, "--tp", 1, "--pp", 1, "--tokens", 4096, "--recompute", "none"]


def layouts(*arguments):
    result = run_plan(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_published_runs_are_predicted():
    errors = [abs(published.error_of(run)) for run in published.runs() if run["use"] == "fit"]
    assert len(errors) == 15 and max(errors) < 0.25 and statistics.median(errors) < 0.12


@pytest.mark.slow
def test_runs_that_the_constants_were_not_fitted_to_are_predicted():
    errors = [abs(published.error_of(run)) for run in published.runs() if run["use"] == "held out"]
    assert len(errors) == 28 and statistics.median(errors) < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("case", memory.CASES, ids=str)
def test_peak_memory_is_within_a_tenth_of_the_allocators_count(case):
    estimate, counted = memory.planned_and_counted(*case)
    assert estimate.gpu_bytes == pytest.approx(counted, rel=0.1)


def test_the_search_finds_what_pricing_every_layout_finds():
    search = Request(gpus=4, hardware="a100-40gb", sequence=2048, batch=8).search("7B")
    everything = [
        search.pricer.price(layout._replace(zero=choice, recompute=recompute))
        for layout in search.layouts()
        for recompute in search.recomputations()
        for ladder in search._ladders(layout.degrees)
        for choice in ladder
    ]
    assert search.best(3)[0] == min((each for each in everything if each.fits), key=rank_of)


def test_given_options_are_held_and_the_rest_is_searched(tmp_path):
    job = [folder_of(LLAMA_8B, tmp_path), "--gpus", 16, "--hardware", "h100", "--sequence", 4096, "--batch", 64]
    found = layouts(*job, "--tp", 2, "--recompute", "selective")
    assert len({each["layout"] for each in found}) == 5
    speeds = [each["tokens_per_second_per_gpu"] for each in found]
    assert speeds == sorted(speeds, reverse=True)
    for each in found:
        config = each["config"]
        assert (config["tensor_parallel"]["autotp_size"], config["dsbackend"]["recompute"]) == (2, "selective")
        assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * each["dp"] == 64
        assert each["gpu_gib"] < 72


def test_a_fixed_layout_is_priced_even_if_it_does_not_fit(tmp_path):
    folder_of(LLAMA_8B, tmp_path)
    (found,) = layouts(tmp_path / "config.json", "--hardware", "rtx4090", *FIXED)
    assert found["gpu_gib"] > 8e9 * 14 / 2**30 and not found["fits"]
    assert found["config"]["zero_optimization"] == {"stage": 3}


def test_a_slow_network_moves_zeros_traffic_into_the_nodes():
    job = [
        "7B",
        "--gpus",
        32,
        "--hardware",
        "h100",
        "--sequence",
        2048,
        "--batch",
        256,
        "--stage",
        3,
        "--tp",
        1,
        "--pp",
        1,
    ]
    fast, slow = (layouts(*job, "--tokens", 2048, "--network-link", speed)[0] for speed in (100, 0.2))
    assert slow["config"]["zero_optimization"]["mics_shard_size"] == 8
    assert slow["tokens_per_second_per_gpu"] < fast["tokens_per_second_per_gpu"]


def test_a_collective_takes_the_links_that_it_crosses():
    hardware = KNOWN["h100"]
    node, network = hardware.node.gb_per_s * 1e9, hardware.network.gb_per_s * 1e9
    for size, stride, speed in ((8, 1, node), (8, 8, network), (8, 4, 2 * network)):
        assert Ranks(hardware, size, stride).ring(8e11).seconds == pytest.approx(7e11 / speed, rel=1e-3)


def test_fine_tuning_needs_only_what_it_trains(tmp_path):
    job = [folder_of(LLAMA_8B, tmp_path), "--hardware", "h100", *FIXED]
    lora, qlora, full, frozen, with_reference = (
        layouts(*job, *options)[0]
        for options in (["--lora", 16], ["--qlora", 16], [], ["--freeze", "model.layers.?"], ["--reference"])
    )
    weights, in_layers = 8.03e9 / 2**30, 6.98e9 / 2**30
    assert lora["gib"]["state"] == pytest.approx(2 * weights + 12 * 42e6 / 2**30, rel=0.02)
    assert lora["gib"]["state"] - qlora["gib"]["state"] == pytest.approx((2 - 0.516) * in_layers, rel=0.01)
    assert full["gib"]["state"] - frozen["gib"]["state"] == pytest.approx(12 * in_layers * 10 / 32, rel=0.01)
    assert with_reference["gib"]["state"] - full["gib"]["state"] == pytest.approx(2 * weights, rel=0.01)
    assert lora["step_seconds"] < full["step_seconds"] < with_reference["step_seconds"]
    (best, *_) = layouts(tmp_path, "--hardware", "a100-40gb", "--sequence", 2048, "--batch", 8, "--lora", 16)
    assert best["host_gib"] == 0


def test_what_changes_the_arithmetic_is_used_only_if_allowed(tmp_path):
    job = ["7B", "--gpus", 8, "--hardware", "h100", "--sequence", 4096, "--batch", 32, "--tp", 1, "--pp", 1, "--sp", 1]
    output = run_plan(*job, "--plot", tmp_path / "chart.png").output
    assert all(f"--allow {name} would give" in output for name in EXTRAS) and "quantization" not in output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    config = layouts(*job, "--allow", "fp8", "--allow", "quantized-gradients")[0]["config"]
    assert config["quantization"]["subchannel"]["enabled"] and "optimizer_state" not in config["dsbackend"]


def test_if_nothing_fits_the_fewest_gpus_are_named():
    job = [
        "13B",
        "--hardware",
        "h100",
        "--sequence",
        1024,
        "--batch",
        48,
        "--host-memory",
        "1GiB",
        "--tp",
        1,
        "--pp",
        1,
    ]
    result = run_plan(*job)
    assert result.exit_code == 1 and "The fewest GPUs that would do are 3." in result.output
    assert [run_plan(*job, "--gpus", gpus, "--json").exit_code for gpus in (2, 3)] == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hardware", "h1000"], "is not one of h100"),
        (["--hardware", __file__], "does not describe hardware"),
        (["--sequence", 1000, "--tokens", 1500], "no whole number of sequences"),
        (["--gpus", 8, "--batch", 12, *FIXED], "multiple of 8"),
        (["--freeze", "nothing"], "matches no parameter"),
        (["--freeze", "*"], "nothing to train"),
        (["--lora", 8, "--lora-target", "nothing"], "Cannot add LoRA"),
        (["--lora-target", "linear0"], "belongs to --lora"),
        (["--measure"], "takes only"),
    ],
)
def test_bad_input_is_named(arguments, message):
    result = run_plan("100M", *arguments)
    assert result.exit_code in (1, 2) and message in result.output, result.output


def train_as_planned(planned):
    engine, update = start(planned)
    update()
    sizes = [engine.mesh[axis].size for axis in ("dp", "tp", "pp", "sp")]
    found = (sizes, engine.zero_optimization_stage(), engine.global_steps, engine.train_batch_size())
    engine.destroy()
    return found


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LLAMA, {}),
        (LLAMA, {"tp": 2, "recompute": "selective"}),
        pytest.param(LLAMA, {"pp": 2, "schedule": "dualpipev"}, marks=pytest.mark.slow),
        pytest.param(MIXTRAL, {"tp": 2, "pp": 2, "gpus": 4}, marks=pytest.mark.slow),
        pytest.param(MIXTRAL, {"sp": 2, "ep": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_best_layout_runs_as_planned(model, options, tmp_path):
    request = Request(**{"gpus": 2, "hardware": "cpu", "sequence": 16, "batch": 8} | options)
    (best,) = request.search(folder_of(model, tmp_path)).best(1)
    degrees = best.layout.degrees
    found = run_on_ranks(train_as_planned, Planned.of(str(tmp_path), best), world=request.gpus)[0]
    assert found == (
        [degrees.replicas, degrees.tensor, degrees.pipeline, degrees.sequence],
        best.layout.zero.stage,
        1,
        8,
    )


@pytest.mark.slow
def test_a_405b_model_on_4096_gpus_is_planned_in_seconds(tmp_path):
    sizes = {"num_hidden_layers": 126, "hidden_size": 16384, "num_attention_heads": 128, "intermediate_size": 53248}
    began = time.process_time()
    found = layouts(folder_of(LLAMA_8B | sizes, tmp_path), "--gpus", 4096, "--sequence", 8192, "--batch", 2048)
    assert time.process_time() - began < 20 and 0.25 < found[0]["mfu"] < 0.6


def measured_with_a_slow_link():
    """Each all-gather sleeps for 40 ms, and so each step of a ring for 20 ms on average."""

    def slow_gather(*args):
        time.sleep(0.04)
        return gather(*args)

    gather = Group.all_gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "all_gather", slow_gather)
        patch.setattr(measure, "_SECONDS", 0.01)
        return measure.measure_hardware(Group.world(torch.device("cpu"))).model_dump_json()


def test_a_measurement_shows_the_link_and_is_the_same_on_every_rank():
    first, second = run_on_ranks(measured_with_a_slow_link)
    assert first == second and Hardware.model_validate_json(first).node.latency_us >= 20_000


@pytest.mark.slow
def test_the_command_measures_this_machine_and_plans_for_it(tmp_path):
    assert run_plan("--measure", "--gpus", 2, "--out", tmp_path / "a b.json").exit_code == 0
    assert load_hardware(str(tmp_path / "a b.json")).gpus_per_node == 2
    assert layouts("10M", "--gpus", 2, "--hardware", tmp_path / "a b.json")[0]["tokens_per_second_per_gpu"] > 0
