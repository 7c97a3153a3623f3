"""The report on speed: its figures against independent counts, what it costs, and the rank that it names."""

import csv
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import dsbackend
from dsbackend.device.peak_rates import peak_tflops
from dsbackend.observe.model_flops import count_flops
from dsbackend.observe.stragglers import Stragglers
from dsbackend.observe.wait_timer import Sample
from dsbackend.pipe import from_causal_lm
from tests.support.families import tiny_model
from tests.support.gpu_standin import checker
from tests.support.integration_ranks import arguments, auto_config, run_client, token_dataset
from tests.support.logs import captured_log
from tests.support.ranks import GPU, SHARED_CARD_BACKEND, run_on_gpu, run_on_ranks

BATCH, LENGTH, WIDTH, VOCAB = 2, 8, 16, 32


def config_for(stage=2, **settings):
    base = {"train_micro_batch_size_per_gpu": BATCH, "optimizer": {"type": "AdamW"}}
    return base | {"zero_optimization": {"stage": stage}} | settings


def start(config):
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB))
    engine = dsbackend.initialize(model=model, config=config)[0]
    return engine, torch.ones(BATCH, LENGTH, dtype=torch.int64, device=engine.device)


def train(config, micro_batches, delays=(0, 0)):
    engine, tokens = start(config)
    with captured_log() as log:
        for _ in range(micro_batches):
            time.sleep(delays[dist.get_rank()])
            with torch.no_grad():
                engine(tokens)  # An evaluation's tokens do not count.
            engine.backward(engine(tokens).sum())
            engine.step()
    engine.destroy()
    return log


def figure(line, name):
    return float(re.search(rf"{name}=([\d.e+-]+)", line)[1])


def test_the_log_and_the_monitor_show_the_figures_and_name_the_slow_rank(tmp_path):
    files = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    options = {"performance_interval": 5, "peak_tflops": 1e-5}
    config = config_for(csv_monitor=files, gradient_accumulation_steps=2, dsbackend=options)
    log, other = run_on_ranks(train, config, 30, (0, 0.03))
    rows = {path.stem: list(csv.reader(path.read_text().splitlines()))[1:] for path in tmp_path.rglob("*Performance*")}
    last = {name.removeprefix("Train_Performance_"): float(values[-1][1]) for name, values in rows.items()}

    assert [step for step, _ in rows["Train_Performance_mfu"]] == ["40", "80", "120"]
    most = 2 * BATCH * LENGTH / 0.03
    assert 0.4 * most < last["tokens_per_second"] < most
    assert last["mfu"] == pytest.approx(last["tokens_per_second"] * 6 * WIDTH * VOCAB / 2 / 1e7)
    assert last["peak_memory_bytes"] > 2**26
    assert last["network_wait_ms"] > 20 and 0.2 < last["network_wait_share"] < 0.8  # One of two ranks waits for 60 ms.
    assert last["slow_rank"] == 1
    assert re.fullmatch(r"step=15, tokens/s=.*, MFU=.*%, peak_memory=.*iB, network_wait=.*, slow_rank=1", log[-1])
    assert sum(line.startswith("Rank 1 is steadily slower") for line in log) == 1
    assert other == []


def test_only_a_steady_lead_over_the_same_stage_counts():
    stragglers = Stragglers([0, 0, 1, 1])
    named = []
    with captured_log():
        for report, busy in enumerate([0.7, 0.7, 0.5, 0.7, 0.7, 0.7, 0.51]):
            stragglers.compare(
                {rank: Sample(1, 1 - each) for rank, each in enumerate([0.5, busy, 0.9, 0.9])}, 10 * report
            )
            named.append(stragglers.slowest)
    assert named == [None] * 5 + [1, None]


def train_with_uneven_settings():
    return train(config_for(steps_per_print=2 + dist.get_rank()), 4), train(
        config_for(steps_per_print=2, dsbackend={"performance_interval": 0}), 4
    )


def test_the_interval_is_rank_0s_steps_per_print_unless_it_is_turned_off():
    (default, turned_off), _ = run_on_ranks(train_with_uneven_settings)
    assert [line.partition(",")[0] for line in default if "tokens/s" in line] == ["step=2", "step=4"]
    assert len(turned_off) == 2 and "tokens/s" not in "".join(turned_off)


def step_without_a_sync():
    engine, tokens = start(config_for(3, dsbackend={"performance_interval": 4}))
    with captured_log() as log:
        try:
            for step in range(14):
                if step == 2:
                    checker.reset()
                    torch.cuda.set_sync_debug_mode("error")
                engine.backward(engine(tokens).sum())
                engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return log, checker.counts["host syncs"]


@pytest.mark.gpu
@pytest.mark.skipif(SHARED_CARD_BACKEND == "gloo", reason="Gloo itself waits for the device.")
def test_the_report_adds_no_wait_for_the_device():
    (log, host_syncs), _ = run_on_gpu(step_without_a_sync)
    assert figure(log[-1], "step") == 12 and figure(log[-1], "network_wait") >= 0
    if GPU == "standin":
        assert host_syncs == 12  # One in each step, for the gradient norm.


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "deepseek_v3", "gemma4_text"])
def test_the_count_equals_what_torch_measures(family):
    model = tiny_model(family, attn_implementation="eager", experts_implementation="eager")
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    with FlopCounterMode(display=False) as counter:
        model(tokens).logits.sum().backward()
    assert count_flops(model).per_token(LENGTH) * tokens.numel() == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_a_frozen_weight_costs_two_thirds():
    assert count_flops(nn.Linear(3, 5).requires_grad_(False)).per_token(7) == 4 * 15


def operations_for_a_token(axis):
    model = tiny_model("llama")
    expected = count_flops(model).per_token(LENGTH)
    tokens = torch.ones(BATCH, LENGTH, dtype=torch.int64)
    degrees = {"tensor": {"tensor_parallel": {"autotp_size": 2}}, "sequence": {"sequence_parallel_size": 2}}
    config = config_for(1, steps_per_print=3, **degrees.get(axis, {}))
    model = from_causal_lm(model, num_stages=2) if axis == "pipeline" else model
    engine = dsbackend.initialize(model=model, config=config)[0]
    positions = torch.arange(LENGTH).expand(BATCH, -1)
    if axis == "sequence":
        tokens, positions = (each.chunk(2, 1)[dist.get_rank()] for each in (tokens, positions))
    with captured_log() as log:
        for step in range(3):
            if step == 1:
                began = time.perf_counter()
            if axis == "pipeline":
                engine.train_batch(iter([(tokens, tokens)]))
            else:
                engine.backward(engine(input_ids=tokens, position_ids=positions).logits.sum())
                engine.step()
            time.sleep(0.05 * (step == 1))
    return log, expected, 2 * BATCH * LENGTH / (time.perf_counter() - began)


@pytest.mark.parametrize("axis", ["tensor", "sequence", "pipeline"])
def test_ranks_that_share_a_batch_count_it_once(axis):
    (log, expected, rate), _ = run_client(operations_for_a_token, axis)
    assert figure(log[-1], "tokens/s") == pytest.approx(rate, rel=0.3)
    assert 2e12 * figure(log[-1], "TFLOP/s/device") / figure(log[-1], "tokens/s") == pytest.approx(expected, rel=0.01)


def train_encoder_decoder():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = T5Config(vocab_size=VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    config = config_for(steps_per_print=2, dsbackend={"peak_tflops": 1})
    engine = dsbackend.initialize(model=T5ForConditionalGeneration(sizes), config=config)[0]
    tokens = torch.ones(BATCH, LENGTH, dtype=torch.int64)
    with captured_log() as log:
        for _ in range(2):
            engine.backward(engine(input_ids=tokens, labels=tokens[:, :2].clone()).loss)
            engine.step()
    return log


def test_an_encoder_decoder_has_a_rate_but_no_mfu():
    log, _ = run_client(train_encoder_decoder)
    assert re.fullmatch(r"step=2, tokens/s=\d+, peak_memory=.*", log[-1])


def run_trainer(folder):
    from transformers import Trainer, TrainingArguments

    config = auto_config(3) | {"dsbackend": {"performance_interval": 2}}
    model = tiny_model("llama", vocab_size=67)
    args = arguments(TrainingArguments, folder, config)
    with captured_log(keeps_level=True) as log:
        Trainer(model, args, train_dataset=token_dataset(32)).train()
    return log


def test_the_trainer_does_not_hide_the_report(tmp_path):
    log, _ = run_client(run_trainer, tmp_path)
    assert re.fullmatch(r"step=4, tokens/s=\d+, TFLOP/s/device=.*, peak_memory=.*, network_wait=.*", log[-1])


def test_a_card_is_known_by_whole_words_of_its_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S"]
    assert [peak_tflops(name) for name in names] == [989, 756, 312, 362]
    assert not any(map(peak_tflops, ["NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"]))
