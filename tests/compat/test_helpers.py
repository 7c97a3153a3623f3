"""The small helpers that trainers import from DeepSpeed's modules, against DeepSpeed's own."""

import os
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dsbackend.errors import ConfigError
from dsbackend.helpers.checkpoint_engine import TorchCheckpointEngine
from dsbackend.helpers.curriculum import CurriculumScheduler
from dsbackend.launch import variables
from tests.support.ranks import run_on_redirected_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

GROWTH = {"total_curriculum_step": 20, "difficulty_step": 8}
CURRICULA = {
    "fixed_linear": GROWTH,
    "fixed_root": {**GROWTH, "root_degree": 2},
    "fixed_discrete": {"difficulty": [12, 40, 100], "max_step": [3, 9]},
}


def curriculum(kind, schedule):
    return {"min_difficulty": 12, "max_difficulty": 100, "schedule_type": kind, "schedule_config": schedule}


def difficulties(_):
    from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

    schedulers = [CurriculumScheduler(curriculum(*each)) for each in CURRICULA.items()]
    return [[scheduler.update_difficulty(step) for step in range(25)] for scheduler in schedulers]


def resources(folder):
    from deepspeed.launcher import runner

    pool = runner.fetch_hostfile(str(folder / "hosts"))
    filters = [("", ""), ("b:0,2", ""), ("", "a@b:1")]
    chosen = [dict(runner.parse_inclusion_exclusion(pool, *each)) for each in filters]
    return dict(pool), chosen, runner.fetch_hostfile(str(folder / "none")), runner.DLTS_HOSTFILE


def constants(_):
    import deepspeed.checkpoint
    import deepspeed.runtime.constants
    from deepspeed.runtime import config, lr_schedules

    wanted = {
        config: "ADAM_OPTIMIZER LAMB_OPTIMIZER",
        lr_schedules: "ONE_CYCLE WARMUP_DECAY_LR WARMUP_NUM_STEPS CYCLE_MAX_MOM",
        deepspeed.runtime.constants: "TRAIN_BATCH_SIZE BFLOAT16 ROUTE_EVAL",
        deepspeed.checkpoint: "UNIVERSAL_CHECKPOINT_INFO UNIVERSAL_CHECKPOINT_VERSION_KEY PADDED_VOCAB_SIZE",
        deepspeed.checkpointing: "_MODEL_PARALLEL_RNG_TRACKER_NAME",
    }
    return [getattr(module, name) for module, names in wanted.items() for name in names.split()]


def zero_configs(_):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    keys = {"stage": 3, "stage3_prefetch_bucket_size": 7, "offload_optimizer": {"device": "cpu", "pipeline_read": True}}
    configs = DeepSpeedZeroConfig(), DeepSpeedZeroConfig(**keys)
    facts = [(c.stage, c.overlap_comm, c.prefetch_bucket_size, c.offload_param) for c in configs]
    return facts, configs[0].offload_optimizer, configs[1].offload_optimizer.pipeline


def small_functions(_):
    from deepspeed.runtime import utils
    from deepspeed.utils import logging
    from deepspeed.utils.torch import required_torch_version

    copied = utils.copy_to_device({"a": [torch.ones(1), 2]}, "meta", torch.is_tensor)
    return (
        utils.partition_uniform(7, 3),
        utils.partition_balanced([1, 1, 1, 5, 1], 3),
        utils.prefix_sum_inc([3, 4, 5]),
        utils.get_global_norm([3, 4]),
        utils.get_inactive_params(nn.Linear(1, 1).parameters()),
        (copied["a"][0].is_meta, copied["a"][1]),
        [required_torch_version(**bound) for bound in ({"min_version": 1.8}, {"max_version": 2.1})],
        logging.get_log_level_from_string("error"),
        logging.should_log_le("error"),
    )


def recompute(_):
    from deepspeed import checkpointing

    value = torch.arange(3.0, requires_grad=True)
    outputs = []
    checkpointing.CheckpointFunction.apply(torch.square, outputs, value)
    outputs[0].sum().backward()
    return value.grad.tolist()


COMPARED = (difficulties, resources, constants, zero_configs, small_functions, recompute)


def answers(folder):
    return {each.__name__: each(folder) for each in COMPARED}


def test_the_helpers_answer_as_deepspeeds_do(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\n# None.\nb slots=3\n")
    assert run_on_redirected_ranks(answers, tmp_path) == run_on_real_deepspeed(answers, tmp_path)


def clip_across_model_parallel_ranks():
    from deepspeed.runtime.utils import clip_grad_norm_

    own_group, _ = dist.new_subgroups(1)
    mpu = SimpleNamespace(
        get_model_parallel_rank=dist.get_rank,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_data_parallel_group=lambda: own_group,
    )
    shared, split = (nn.Parameter(torch.zeros(1)) for _ in range(2))
    split.tensor_model_parallel = True
    shared.grad = torch.tensor([2.0])
    split.grad = torch.tensor([3.0 + 3 * dist.get_rank()])
    return clip_grad_norm_([shared, split], 3.5, mpu=mpu).item(), shared.grad.item(), split.grad.item()


def test_clipping_counts_a_shared_parameter_once():
    assert run_on_redirected_ranks(clip_across_model_parallel_ranks) == [
        pytest.approx((7, 1, 1.5)),
        pytest.approx((7, 1, 3)),
    ]


def start_as_gpt_neox_does(folder):
    import deepspeed
    from deepspeed.git_version_info import version
    from deepspeed.launcher import runner
    from deepspeed.monitor.csv_monitor import csvMonitor
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer

    assert version == deepspeed.__version__
    mpi = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
    with mock.patch.dict(os.environ, {**mpi, "MASTER_ADDR": "127.0.0.1", "A_TOKEN": "x"}, clear=True):
        deepspeed.comm.mpi_discovery()
        assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")] == ["3", "4", "1"]
        assert "A_TOKEN" not in variables.for_other_machines()
        runner.EXPORT_ENVS.append("A_TOKEN")
        assert variables.for_other_machines()[runner.EXPORT_ENVS.pop()] == "x"

    accelerator = deepspeed.get_accelerator()
    state = accelerator.get_rng_state()
    first = torch.rand(2, device=accelerator.device_name())
    deepspeed.checkpointing._set_cuda_rng_state(state)
    assert torch.equal(torch.rand(2, device=accelerator.device_name()), first)
    assert deepspeed.checkpointing._CUDA_RNG_STATE_TRACKER is deepspeed.checkpointing.get_cuda_rng_tracker()

    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "optimizer": {"type": "Adam"}}
    optimizer = deepspeed.initialize(model=nn.Linear(2, 2), config=config)[1]
    assert [isinstance(optimizer, kind) for kind in (BF16_Optimizer, FP16_Optimizer)] == [True, False]
    assert not optimizer.needs_scaler()

    config["csv_monitor"] = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    csvMonitor(deepspeed.DeepSpeedConfig(config).monitor_config.csv_monitor).write_events([("loss", 0.5, 7)])


def test_the_names_that_a_megatron_program_starts_with_do_their_jobs(tmp_path):
    run_on_redirected_ranks(start_as_gpt_neox_does, tmp_path)
    assert (tmp_path / "job/loss.csv").read_text().split()[1:] == ["7,0.5"]


@pytest.mark.parametrize(
    ("kind", "schedule", "cause"),
    [
        ("linear", GROWTH, "Use one of fixed_linear"),
        ("fixed_root", GROWTH, "lacks root_degree"),
        ("fixed_linear", {**GROWTH, "difficulty_step": 0}, "difficulty_step is 0"),
        ("fixed_discrete", {"difficulty": [1, 2], "max_step": [3, 4]}, "but the last"),
    ],
)
def test_a_wrong_curriculum_is_refused(kind, schedule, cause):
    with pytest.raises(ConfigError, match=cause):
        CurriculumScheduler(curriculum(kind, schedule))


def test_the_checkpoint_engine_reads_tensors_and_no_objects(tmp_path):
    files = TorchCheckpointEngine()
    files.save({"a": torch.arange(3)}, tmp_path / "plain.pt")
    assert files.load(tmp_path / "plain.pt")["a"].tolist() == [0, 1, 2]
    files.save(SimpleNamespace(), tmp_path / "object.pt")
    with pytest.raises(pickle.UnpicklingError):
        files.load(tmp_path / "object.pt")


def test_a_custom_curriculum_resumes():
    first, second = (CurriculumScheduler(curriculum("custom", {})) for _ in range(2))
    first.set_custom_get_difficulty(lambda step: 8 * step)
    assert first.get_difficulty(3) == first.update_difficulty(3) == 24
    second.set_state(dict(first.get_state()))
    first.set_current_difficulty(16)
    assert (first.get_current_difficulty(), second.get_current_difficulty()) == (16, 24)
