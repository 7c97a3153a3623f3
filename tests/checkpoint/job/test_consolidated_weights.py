"""Whole weights come from the modules, with every name of a tied one."""

import copy
import pickle
import weakref
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_model
from torch import nn

import dsbackend
from dsbackend import checkpoint
from dsbackend.checkpoint.job import weights_file
from dsbackend.errors import CheckpointError, UsageError
from dsbackend.parallel.pipeline.huggingface import from_causal_lm
from dsbackend.parallel.pipeline.module import PipelineModule
from tests.checkpoint.jobs import Job, Model, weights_of
from tests.support.ranks import run_on_ranks


class ValueHead(nn.Module):
    """Like TRL's around a PEFT model, it saves only its head. It also ignores `keep_vars`."""

    def __init__(self, seed):
        super().__init__()
        self.body, self.head = Model(seed), nn.Linear(2, 1)

    def state_dict(self, *args, **kwargs):
        return self.head.state_dict(prefix="head.")


def save_wrapped(path):
    expected = nn.Module.state_dict(ValueHead(0))
    Job(3).start(dsbackend, ValueHead(0)).save_checkpoint(path)
    engine = Job(3).start(dsbackend, ValueHead(1))
    engine.load_checkpoint(path)
    assert engine.save_16bit_model(path)
    torch.testing.assert_close(torch.load(path / "pytorch_model.bin"), expected, rtol=0, atol=0)


def test_a_wrappers_state_dict_hides_no_weights(tmp_path):
    run_on_ranks(save_wrapped, tmp_path)


def save_a_submodule_on_rank_0(path):
    """As sentence-transformers does, which ignores the weights that the Trainer has consolidated for it."""
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}, "zero_optimization": zero}
    engine, *_ = dsbackend.initialize(model=model, config=config)

    def edit():
        with dsbackend.zero.GatheredParameters(model[1].weight, modifier_rank=0):
            model[1].weight.data.add_(1)

    def assert_refused():
        with pytest.raises(UsageError, match="partitioned"):
            torch.save(model[1].state_dict(), path / f"refused-{dist.get_rank()}.pt")

    engine.save_checkpoint(path)
    engine.backward(engine(torch.ones(3)).sum())
    for change in (engine.step, edit, lambda: engine.load_checkpoint(path)):
        with dsbackend.zero.GatheredParameters(model[1].parameters()):
            expected = {name: value.clone() for name, value in model[1].state_dict().items()}
        consolidated = engine._zero3_consolidated_16bit_state_dict()
        if consolidated:
            torch.save(model[1].state_dict(), path / "head.pt")
            torch.testing.assert_close(torch.load(path / "head.pt"), expected, rtol=0, atol=0)
        change()
        assert_refused()
    engine._zero3_consolidated_16bit_state_dict()  # Nothing keeps these alive.
    assert_refused()


def test_state_dict_has_the_consolidated_weights_while_they_are_alive_and_current(tmp_path):
    run_on_ranks(save_a_submodule_on_rank_0, tmp_path)


def save_with_safetensors(folder, stage):
    model, path = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)), folder / f"rank{dist.get_rank()}.safetensors"
    config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": stage}}
    dsbackend.initialize(model=model, config=config)
    save_model(model[1], path)
    torch.testing.assert_close(load_file(path), model[1].state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_safetensors_saves_parameters_that_are_views_of_a_bucket(tmp_path, stage):
    run_on_ranks(save_with_safetensors, tmp_path, stage)


def save_hf_format(model, path):
    """With the next function, this is how DeepSpeed-Chat saves at stage 3."""
    torch.save(model.state_dict(), path)


def save_zero_three_model(model, path):
    with dsbackend.zero.GatheredParameters(model.parameters()):
        torch.save({name: param.data for name, param in model.named_parameters()}, path)


def save_twice(folder):
    path = folder / f"rank{dist.get_rank()}.bin"
    with dsbackend.zero.Init():
        model = nn.Linear(3, 5)
    save_hf_format(model, path)
    with pytest.raises(pickle.UnpicklingError, match="saved_while_partitioned"):
        torch.load(path, weights_only=True)
    save_zero_three_model(model, path)
    assert torch.load(path)["weight"].shape == (5, 3)


def test_a_file_that_deepspeed_chat_overwrites_is_written_but_cannot_be_loaded(tmp_path):
    run_on_ranks(save_twice, tmp_path)


def shared_by_layers(num_stages):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
    model[3].weight = model[0].weight
    return model, PipelineModule(list(model), num_stages, loss_fn=nn.MSELoss(), partition_method="uniform")


def tied_llama(num_stages):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))
    return model, from_causal_lm(model, num_stages=num_stages, partition_method="uniform")


def save_pipeline(build, path):
    for num_stages in (1, dist.get_world_size()):
        model, module = build(num_stages)
        expected = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
        engine = Job(1, extra={"optimizer": {"type": "Adam"}}).start(dsbackend, module)
        engine.save_checkpoint(path)
        engine.save_16bit_model(path)
        merged = load_file(checkpoint.merge(path, path / f"merged-{num_stages}-{dist.get_rank()}")[0])
        for weights in (merged, torch.load(path / "pytorch_model.bin")):
            torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("build", [shared_by_layers, tied_llama])
def test_a_pipeline_saves_every_name_of_a_tied_weight(build, tmp_path):
    run_on_ranks(save_pipeline, build, tmp_path)


def save_16bit(path):
    engine = Job(3, "bf16").start(dsbackend)
    assert engine.save_16bit_model(path)
    assert engine.save_16bit_model(path, "model.safetensors")
    for written in (torch.load(path / "pytorch_model.bin"), load_file(path / "model.safetensors")):
        torch.testing.assert_close(written, weights_of(dsbackend, engine), rtol=0, atol=0)
    mapped = torch.load(path / "pytorch_model.bin", mmap=True)
    assert list(mapped) == list(engine.module.state_dict())
    assert mapped["head.weight"].data_ptr() == mapped["embed.weight"].data_ptr()
    with zipfile.ZipFile(path / "pytorch_model.bin") as archive:
        assert archive.testzip() is None

    before = {file: file.read_bytes() for file in path.iterdir()}
    for name in ("pytorch_model.bin", "model.safetensors"):
        with (
            mock.patch("os.pwrite", side_effect=OSError(28, "No space left")),
            pytest.raises(CheckpointError, match=r"rank 0.*No space left"),
        ):
            engine.save_16bit_model(path, name)
    assert {file: file.read_bytes() for file in path.iterdir()} == before
    dist.barrier()

    seen, as_listed = [], weights_file._as_listed

    def count_alive(values, listed):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(values))
        return as_listed(values, listed)

    with mock.patch.object(weights_file, "_as_listed", count_alive):
        engine.save_16bit_model(path)
    assert seen or dist.get_rank()


def test_save_16bit_model_always_writes(tmp_path):
    run_on_ranks(save_16bit, tmp_path / "new")


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"scale": torch.ones(2)}


def save_odd_values(path):
    buffers = {"empty": torch.ones(0, 3), "strided": torch.arange(6).view(2, 3).t(), "sparse": torch.eye(3).to_sparse()}
    for kind, names in [(nn.Linear, ["empty", "strided"]), (nn.Linear, ["sparse"]), (WithExtraState, [])]:
        torch.manual_seed(0)
        model = kind(3, 3)
        for name in names:
            model.register_buffer(name, buffers[name])
        expected = copy.deepcopy(model.state_dict())
        Job(3).start(dsbackend, model).save_16bit_model(path)
        torch.testing.assert_close(torch.load(path / "pytorch_model.bin"), dict(expected), rtol=0, atol=0)


def test_save_16bit_model_keeps_odd_buffers_and_extra_state(tmp_path):
    run_on_ranks(save_odd_values, tmp_path)
