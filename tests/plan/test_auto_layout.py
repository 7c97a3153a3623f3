"""`"layout": "auto"` chooses what fits, keeps what is given, and trains as plain PyTorch does."""

import copy

import pytest
import torch
import torch.distributed as dist

import dsbackend
from dsbackend.config import load_config
from dsbackend.errors import ConfigError
from dsbackend.plan.hardware import KNOWN, Link
from tests.plan.test_planner import LLAMA, MIXTRAL
from tests.support.ranks import DEVICE, run_on_ranks

SEQUENCE = 64


def hardware_file(tmp_path, mebibytes, **changes):
    path = tmp_path / "hardware.json"
    path.write_text(KNOWN["cpu"].model_copy(update={"memory_gib": mebibytes / 1024, **changes}).model_dump_json())
    return str(path)


def train(settings, hardware, extra):
    """Returns the config that the engine ran, once its losses have been compared with one process's."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    plain = copy.deepcopy(model)
    tokens = torch.randint(100, (2, 4, SEQUENCE))
    own = {"layout": "auto", "layout_sequence": SEQUENCE, "layout_hardware": hardware}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "dsbackend": own, **extra}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    engine = dsbackend.initialize(model=model, optimizer=optimizer, config=config)[0]
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        batch = tokens[dist.get_rank()].to(DEVICE)
        loss = engine(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        losses = [plain(input_ids=each, labels=each).loss for each in tokens]
        (sum(losses) / 2).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        torch.testing.assert_close(loss.cpu(), losses[dist.get_rank()], rtol=1e-4, atol=0)
    ran = engine.settings
    engine.destroy()
    return ran.zero_optimization.stage, ran.dsbackend.recompute, ran.expert_parallel.autoep_size


def test_with_room_nothing_is_recomputed(tmp_path):
    for hardware in (hardware_file(tmp_path, 1000), None):
        first, second = run_on_ranks(train, LLAMA, hardware, {})
        assert first == second and first[0] < 3 and first[1] == "none"


def test_with_little_room_blocks_are_recomputed_and_a_given_stage_is_kept(tmp_path):
    stage, recompute, _ = run_on_ranks(train, LLAMA, hardware_file(tmp_path, 6), {"zero_optimization": {"stage": 2}})[0]
    assert stage == 2 and recompute != "none"


def test_large_experts_are_spread_over_a_slow_link(tmp_path):
    hardware = hardware_file(tmp_path, 1000, node=Link(gb_per_s=0.001, latency_us=1, overlap=0))
    assert run_on_ranks(train, MIXTRAL | {"intermediate_size": 512}, hardware, {})[0][2] == 2


def refusal(hardware):
    with pytest.raises(ConfigError) as caught:
        train(LLAMA, hardware, {})
    return str(caught.value)


def test_if_nothing_fits_every_rank_says_so(tmp_path):
    assert all(
        "no layout fits samples of 64 tokens" in text for text in run_on_ranks(refusal, hardware_file(tmp_path, 1))
    )


def test_its_other_keys_need_it():
    with pytest.raises(ConfigError, match=r"needs dsbackend\.layout"):
        load_config({"dsbackend": {"layout_sequence": 128}})
