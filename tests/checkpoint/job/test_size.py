"""At stage 3 a checkpoint holds no 16-bit weights that its masters imply, and every reader still gets them."""

import pytest
import torch
from safetensors.torch import load_file

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.format import pickles
from dsbackend.utils import safe_get_full_fp32_param
from tests.checkpoint.jobs import Job, train, weights_of
from tests.support.ranks import run_on_ranks

OFFLOADED = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def save_an_edited_model(path, precision, zero):
    engine = Job(3, precision, zero=zero).start(dsbackend)
    train(engine, range(2))
    with dsbackend.zero.GatheredParameters([engine.module.blocks[0].weight], modifier_rank=0):
        engine.module.blocks[0].weight.data[::2] = 0.25
    weights = weights_of(dsbackend, engine)
    engine.save_checkpoint(path)

    for stage, options in ((3, {}), (2, {}), (2, {"load_module_only": True})):
        other = Job(stage, precision, seed=1).start(dsbackend)
        other.load_checkpoint(path, **options)
        torch.testing.assert_close(weights_of(dsbackend, other), weights, rtol=0, atol=0)
    master = safe_get_full_fp32_param(other.module.blocks[2].weight)
    assert torch.equal(master.cpu(), weights["blocks.2.weight"].float())
    return weights


@pytest.mark.parametrize(("precision", "zero"), [("bf16", {}), ("fp16", OFFLOADED)])
def test_trained_weights_are_stored_once(precision, zero, tmp_path):
    weights = run_on_ranks(save_an_edited_model, tmp_path / "saved", precision, zero)[0]

    tensors = checkpoint.inspect(tmp_path / "saved")["tensors"]
    assert set(tensors["blocks.0.weight"]["stored"]) == {"master", "exp_avg", "exp_avg_sq"}
    assert set(tensors["blocks.1.weight"]["stored"]) == {"weight"}  # It is frozen.
    trained = {name: weights[name] for name, tensor in tensors.items() if tensor["kind"] == "trained"}
    merged = load_file(*checkpoint.merge(tmp_path / "saved", tmp_path / "merged", dtype=precision))
    tag = checkpoint.export_deepspeed(tmp_path / "saved", tmp_path / "exported", 2, 2)
    exported = pickles.load(tag / "mp_rank_00_model_states.pt", tag, trust=False, inert=True)["module"]
    for found in (merged, exported):
        torch.testing.assert_close({name: found[name] for name in trained}, trained, rtol=0, atol=0)
