"""Saving and resuming in the engine. The oracles are the uninterrupted run and one process of plain PyTorch."""

import argparse
import collections
import json
import os
import random
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.format import boxes
from dsbackend.checkpoint.sources import open_checkpoint
from dsbackend.errors import CheckpointError
from tests.checkpoint.jobs import SLOTS, Job, Model, batch, plain_run, run, start_megatron, train, weights_of
from tests.support.ranks import DEVICE, run_on_ranks

CPU_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ASYNC = {"dsbackend": {"async_checkpoint": True}}


def our_run(job, steps, world=2, **options):
    return run_on_ranks(run, "dsbackend", job, steps, world=world, **options)[0]


class Noisy(Model):
    """Draws from every generator, and has statistics that differ by rank and state that is not a tensor."""

    def __init__(self, seed):
        super().__init__(seed)
        self.norm, self.calls = nn.BatchNorm1d(1, affine=False), 0

    def forward(self, tokens):
        self.calls += 1
        self.norm(torch.rand(4, 1, device=tokens.device))
        noise = torch.rand((), device=tokens.device) + random.random() + np.random.rand()
        return super().forward(tokens) * (noise + self.norm.running_mean.sum() + 1 / self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def resume_noisy_run(job, path):
    def start(seed):
        engine = job.start(dsbackend, Noisy(seed))
        engine.lr_scheduler = torch.optim.lr_scheduler.MultiStepLR(engine.basic_optimizer, [1, 3])
        for seed_with in (torch.manual_seed, random.seed, np.random.seed):
            seed_with(10 * seed + dist.get_rank())
        return engine

    def finish(engine):
        losses = train(engine, range(2, 5))
        with dsbackend.zero.GatheredParameters(list(engine.parameters())):
            weights = [value.tolist() for value in (*engine.parameters(), *engine.buffers())]
        counters = (engine.global_steps, engine.global_samples, engine.micro_steps, engine.optimizer.cur_scale)
        return losses, weights, counters, engine.get_lr()

    first = start(0)
    train(first, range(2))
    with mock.patch.object(boxes, "MAX_PIECE_BYTES", 128):
        first.save_checkpoint(path)
        expected = finish(first)
        second = start(1)
        train(second, range(1))  # Clients also load into an engine that has trained.
        second.load_checkpoint(path)
    assert finish(second) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "job",
    [Job(0), Job(1, "bf16"), Job(2, "fp16", zero=CPU_OFFLOAD), Job(3), Job(3, "bf16", extra=ASYNC)],
    ids=lambda job: f"{job.stage}-{job.precision}",
)
def test_a_resume_on_the_same_layout_is_exact(job, tmp_path):
    run_on_ranks(resume_noisy_run, job, tmp_path)


@pytest.mark.gpu
def test_a_run_that_changes_layout_at_every_step_ends_where_plain_torch_does(tmp_path):
    on_disk = {key: {"device": "nvme", "nvme_path": str(tmp_path)} for key in ("offload_optimizer", "offload_param")}
    moves = [(2, 0, {}), (3, 3, {}), (1, 1, {}), (2, 3, on_disk), (2, 2, CPU_OFFLOAD), (3, 1, {}), (1, 0, {})]
    for step, (world, stage, zero) in enumerate(moves):
        load = tmp_path if step else None
        last = our_run(Job(stage, seed=step, zero=zero), range(step, step + 1), world, load=load, save=tmp_path)

    torch.testing.assert_close(last["weights"], plain_run(len(moves))[0].state_dict())
    assert last["global_steps"] == len(moves)


def test_a_change_of_precision_keeps_the_masters(tmp_path):
    exact = our_run(Job(2), range(2), save=tmp_path / "fp32")["weights"]
    rounded = our_run(Job(3, "bf16", seed=1), range(0), load=tmp_path / "fp32", save=tmp_path / "bf16")["weights"]
    back = our_run(Job(1, seed=2), range(0), load=tmp_path / "bf16")["weights"]

    assert torch.equal(rounded["embed.weight"], exact["embed.weight"].bfloat16())
    assert torch.equal(back["embed.weight"], exact["embed.weight"])


class Counting(torch.optim.Optimizer):
    """Keeps a list of tensors and a Python number for each parameter, as preconditioned optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["history"] = [*state.get("history", [])[-1:], p.grad.clone()]
                p.data -= group["lr"] * sum(state["history"]) / state["count"]


def make_optimizer(name, model):
    return getattr(torch.optim, name, Counting)([p for p in model.parameters() if p.requires_grad], lr=0.01)


def train_with(name, stage, steps, path):
    engine = Job(stage, seed=steps.start).start(dsbackend, optimizer=lambda model: make_optimizer(name, model))
    engine.load_checkpoint(path)
    train(engine, steps)
    engine.save_checkpoint(path)
    return weights_of(dsbackend, engine)


@pytest.mark.parametrize("name", ["SGD", "NAdam", "Adafactor", "Counting"])
def test_other_optimizers_resume_on_other_layouts(name, tmp_path):
    model = Model()
    optimizer = make_optimizer(name, model)
    for step, (world, stage) in enumerate([(2, 2), (3, 3), (2, 0), (2, 1)]):
        weights = run_on_ranks(train_with, name, stage, range(step, step + 1), tmp_path, world=world)[0]
        optimizer.zero_grad()
        (sum(model(batch(step, slot)) for slot in range(SLOTS)) / SLOTS).backward()
        optimizer.step()
    torch.testing.assert_close(weights, model.state_dict())


def test_replicated_state_is_written_once_and_shared_out(tmp_path):
    our_run(Job(0, "bf16"), range(1), world=3, save=tmp_path)
    saved = open_checkpoint(tmp_path)

    entries = [entry for file in saved.files() for entry in load_file(file.path).items()]
    stored = [tensor for key, tensor in entries if "record" not in key and not key.startswith("padding@")]
    assert sum(t.nbytes for t in stored) == sum(a.nbytes for t in saved.tensors.values() for a in t.arrays.values())
    assert len({piece.source for tensor in saved.tensors.values() for piece in tensor.best.pieces}) == 3
    assert sorted(saved.records) == ["client-0", "job-0", "rank-0", "rank-1", "rank-2"]


def nested_state():
    return {
        "history": [1, {"nested": (2.5, None, float("inf"))}, {3: b"\x00", "$tuple": {1, 2}}],
        "ordered": collections.OrderedDict(b=collections.deque([1], 4), a=collections.defaultdict(list, x=[2])),
        "args": argparse.Namespace(out=Path("/runs/ü"), seed=2**70),
        "best": np.float32(0.5),
        "arrays": [torch.arange(6).view(2, 3).t(), torch.ones((), dtype=torch.bfloat16), np.eye(2)],
        "rank": dist.get_rank(),
    }


def round_trip_client_state(stage, path):
    engine = Job(stage).start(dsbackend)
    engine.save_checkpoint(path, client_state=nested_state())
    loaded = engine.load_checkpoint(path)[1]
    # As in DeepSpeed, only stage 3 keeps each rank's own.
    expected = nested_state() | ({} if stage == 3 else {"rank": 0})
    assert repr({key: loaded[key] for key in expected}) == repr(expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_client_state_comes_back_with_its_types_and_without_pickles(stage, tmp_path):
    run_on_ranks(round_trip_client_state, stage, tmp_path)
    assert {file.suffix for file in (tmp_path / "global_step0").iterdir()} == {".json", ".safetensors"}


def round_trip_objects(path):
    engine = Job(1).start(dsbackend)
    engine.save_checkpoint(path, client_state={"share": Fraction(1, 3)})
    with pytest.raises(CheckpointError, match=r"client-0-\w+\.pt holds objects of fractions\.Fraction"):
        engine.load_checkpoint(path)
    with torch.serialization.safe_globals([Fraction]):
        assert engine.load_checkpoint(path)[1]["share"] == Fraction(1, 3)
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        assert engine.load_checkpoint(path)[1]["share"] == Fraction(1, 3)

    with pytest.raises(CheckpointError, match="rank 1: Cannot save client_state"):
        engine.save_checkpoint(path, client_state={"callback": (lambda: 0) if dist.get_rank() else None})
    assert checkpoint.verify(path)["ok"]


def test_objects_in_client_state_load_only_when_allowed(tmp_path):
    run_on_ranks(round_trip_objects, tmp_path)


def load_parts(path):
    def moment(engine):
        return dsbackend.utils.safe_get_full_optimizer_state(engine.module.embed.weight, "exp_avg").abs().sum()

    saver = Job(2, "bf16").start(dsbackend)
    train(saver, range(2))
    saver.optimizer.param_groups[0]["lr"] = 0.5
    saver.save_checkpoint(path)
    for options, expected in [
        ({}, (2, 0.5, moment(saver))),
        ({"load_optimizer_states": False}, (2, 0.01, 0)),
        ({"load_module_only": True}, (0, 0.01, 0)),
    ]:
        engine = Job(2, "bf16", seed=1).start(dsbackend)
        groups = list(engine.basic_optimizer.param_groups)
        engine.load_checkpoint(path, **options)
        assert (engine.global_steps, groups[0]["lr"], moment(engine)) == expected
        torch.testing.assert_close(weights_of(dsbackend, engine), weights_of(dsbackend, saver), rtol=0, atol=0)

    engine = Job(3, "bf16", seed=1).start(dsbackend)
    expected = weights_of(dsbackend, engine) | {"gain": saver.module.gain.detach().cpu()}
    engine.load_checkpoint(path, custom_load_fn=lambda src, dst: dst.load_state_dict({"gain": src["gain"]}, False))
    for group in engine.optimizer.param_groups:
        group["lr"] = 0.0
    train(engine, range(1))  # The masters must agree with what the function left.
    torch.testing.assert_close(weights_of(dsbackend, engine), expected, rtol=0, atol=0)


def test_loading_only_parts(tmp_path):
    run_on_ranks(load_parts, tmp_path)


def load_without_frozen(path):
    Job(3).start(dsbackend).save_checkpoint(path, exclude_frozen_parameters=True)
    engine = Job(3, seed=1).start(dsbackend)
    with pytest.raises(CheckpointError, match=r"'blocks\.1\.weight'.*exclude_frozen_parameters"):
        engine.load_checkpoint(path)
    engine.load_checkpoint(path, load_module_strict=False)
    expected = Model(0).state_dict() | {"blocks.1.weight": Model(1).blocks[1].weight}
    torch.testing.assert_close(weights_of(dsbackend, engine), expected)


def test_frozen_parameters_can_be_left_out(tmp_path):
    run_on_ranks(load_without_frozen, tmp_path)


def test_a_job_starts_from_split_weights(tmp_path):
    our_run(Job(1), range(0), save=tmp_path / "saved")
    checkpoint.merge(tmp_path / "saved", tmp_path / "merged")
    checkpoint.split(tmp_path / "merged", tmp_path / "split", world_size=3)

    trained = our_run(Job(3, seed=1), range(2), load=tmp_path / "split")["weights"]

    torch.testing.assert_close(trained, plain_run(2)[0].state_dict())


def test_a_split_checkpoint_resumes_exactly(tmp_path):
    whole = our_run(Job(2, "bf16"), range(4), save=tmp_path / "saved", save_at=2)
    checkpoint.split(tmp_path / "saved", tmp_path / "split", world_size=5, stage=3)
    assert our_run(Job(2, "bf16", 1), range(2, 4), load=tmp_path / "split")["losses"] == whole["losses"][SLOTS:]


def save_slices(path):
    saver, loader = start_megatron(dsbackend, torch.arange(24.0)), start_megatron(dsbackend, torch.zeros(24))
    saver.save_checkpoint(path)
    loader.load_checkpoint(path)
    torch.testing.assert_close(loader.module.state_dict(), saver.module.state_dict())


def test_tensor_parallel_slices_are_boxes_of_the_full_tensor(tmp_path):
    run_on_ranks(save_slices, tmp_path)
    full = torch.arange(24.0).view(3, 8)
    expected = {"fused": full, "norm": full[0]} | {f"opaque.tensor_rank_{rank}_of_2": full[rank] for rank in (0, 1)}
    torch.testing.assert_close(load_file(checkpoint.merge(tmp_path, tmp_path / "out")[0]), expected)


def merge_and_reload_a_transformers_model(path):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=31, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    engine = Job(3).start(dsbackend, model)
    tokens = torch.arange(8, device=DEVICE)[None]
    for _ in range(SLOTS):
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
    engine.save_checkpoint(path)
    checkpoint.merge(path, path / "merged", max_shard_size="2KB")

    loaded, report = AutoModelForCausalLM.from_pretrained(path / "merged", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert len(set(json.loads((path / "merged/model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    torch.testing.assert_close(loaded.state_dict(), weights_of(dsbackend, engine), rtol=0, atol=0)


def test_from_pretrained_loads_a_merge(tmp_path):
    run_on_ranks(merge_and_reload_a_transformers_model, tmp_path, world=1)
