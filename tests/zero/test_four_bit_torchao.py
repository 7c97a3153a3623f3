"""A frozen base of torchao's NF4 weights is sharded as untouched bytes, and trains as it does in one process."""

import pytest
import torch
import torch.distributed as dist

import dsbackend
from tests.support import four_bit_jobs as jobs
from tests.support.four_bit_jobs import torchao_layer
from tests.support.ranks import Ranks, run_on_gpu, run_on_ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(("stage", "world"), [(2, 2), (3, 2), pytest.param(3, 3, marks=slow)])
def test_training(stage, world):
    run_on_ranks(jobs.check_training, torchao_layer, stage, world=world)


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [{}, {"offload_param": {"device": "cpu", "pin_memory": True}}], ids=["gpu", "host"])
def test_training_on_a_gpu(zero):
    run_on_gpu(jobs.check_training, torchao_layer, **zero)


def test_moving_states_in_bf16():
    run_on_gpu(jobs.check_moving_states_in_bf16, torchao_layer)


def test_a_forward_keeps_nothing_gathered():
    run_on_ranks(jobs.check_forward_keeps_nothing_gathered, torchao_layer)


def test_resuming_at_another_stage_and_back(tmp_path):
    run_on_ranks(jobs.check_resuming, torchao_layer, tmp_path, 1)


def test_exports_copies_and_new_engines(tmp_path):
    run_on_ranks(jobs.check_user_code, torchao_layer, tmp_path)


def load_on_the_first_rank():
    other = jobs.build(torchao_layer, seed=1)
    model = jobs.start(jobs.build(torchao_layer)).module
    with dsbackend.zero.GatheredParameters(model.parameters(), modifier_rank=0):
        if dist.get_rank() == 0:
            model.load_state_dict(other.state_dict())
    jobs.assert_same_base(model, other)


def test_a_write_under_gathered_parameters_reaches_every_part():
    run_on_ranks(load_on_the_first_rank)


def small_weight_after_a_save(zero, folder):
    from torchao.quantization import to_nf4

    model = torch.nn.Linear(32, 64)
    model.weight = torch.nn.Parameter(to_nf4(model.weight.detach(), 64, 32), requires_grad=False)
    config = {"train_micro_batch_size_per_gpu": 1, "log_level": "error", "zero_optimization": {"stage": 3, **zero}}
    engine = dsbackend.initialize(model=model, optimizer=jobs.sgd(model), config=config)[0]
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    return model.weight.quantized_data.numel()


@pytest.mark.parametrize(("zero", "num_bytes"), [({}, 0), ({"param_persistence_threshold": 32 * 64}, 32 * 32)])
def test_only_a_given_persistence_threshold_keeps_weights_whole(zero, num_bytes, tmp_path):
    assert run_on_ranks(small_weight_after_a_save, zero, tmp_path) == [num_bytes] * 2


def resume_in_a_pipeline(folder):
    def start(seed):
        module = dsbackend.pipe.PipelineModule(
            list(jobs.build(torchao_layer, seed))[:2], num_stages=2, loss_fn=torch.dist
        )
        return jobs.start(module)

    engine = start(seed=0)
    engine.save_checkpoint(folder)
    flat = jobs.start(jobs.build(torchao_layer, seed=1)[:2])
    flat.load_checkpoint(folder)
    jobs.assert_same_base(flat.module, jobs.build(torchao_layer)[:2])


@slow
def test_a_pipelines_checkpoint_names_the_parts_as_the_whole_model_does(tmp_path):
    with Ranks(4) as ranks:
        ranks.run(resume_in_a_pipeline, tmp_path)
