"""The long tail of DeepSpeed's names. Those with an answer are compared with DeepSpeed's own."""

import contextlib
import io
import json
import logging
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend.checkpoint import zero_to_fp32
from dsbackend.errors import CheckpointError, UnsupportedError
from dsbackend.helpers import autocast
from dsbackend.helpers.state_devices import get_state_devices
from tests.support.ranks import run_on_gpu, run_on_ranks, run_on_redirected_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

GETTERS = """
    train_batch_size dataloader_drop_last optimizer_params scheduler_name scheduler_params fp16_enabled
    torch_autocast_enabled torch_autocast_dtype zero_optimization_partition_gradients
    zero_optimization_partition_weights zero_offload_optimizer zero_offload_param zero_cpu_offload
    zero_nvme_offload_optimizer zero_gather_16bit_weights_on_model_save dump_state gradient_predivide_factor
    load_universal_checkpoint flops_profiler_enabled flops_profiler_profile_step flops_profiler_module_depth
    flops_profiler_top_modules flops_profiler_detailed flops_profiler_output_file flops_profiler_recompute_fwd_factor
    zero_reduce_scatter zero_contiguous_gradients zero_reduce_bucket_size zero_allgather_bucket_size zero_sub_group_size
    zero_max_live_parameters zero_max_reuse_distance zero_param_persistence_threshold zero_model_persistence_threshold
    zero_allgather_partitions zero_round_robin_gradients zero_ignore_unused_parameters zero_elastic_checkpoint
    zero_load_from_fp32_weights zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients
    fp16_master_weights_and_gradients bf16_master_weights_and_gradients bf16_optimizer_states postscale_gradients
    autotuning_enabled data_efficiency_enabled initial_dynamic_scale
"""
SIZES = """
    reduce_bucket_size allgather_bucket_size sub_group_size stage3_max_live_parameters stage3_max_reuse_distance
    stage3_param_persistence_threshold stage3_model_persistence_threshold
"""


def start(backend, stage, **config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3))
    zero = {"stage": stage, **{key: 100 + 2 * index for index, key in enumerate(SIZES.split())}}
    config = {"train_batch_size": 12, "gradient_accumulation_steps": 1, "zero_optimization": zero, **config}
    return backend.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def train(engine):
    engine.backward(engine(torch.ones(1, 5, device=engine.device, dtype=engine.get_data_types()[0])).sum())
    engine.step()


def getters(_):
    import deepspeed
    from deepspeed.runtime import torch_autocast

    engine = start(
        deepspeed,
        2,
        torch_autocast={"enabled": True, "dtype": "bfloat16"},
        scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
        flops_profiler={"profile_step": 7, "module_depth": 2, "top_modules": 3, "recompute_fwd_factor": 0.5},
        dataloader_drop_last=True,
    )
    engine.set_train_micro_batch_size(2)
    facts = {name: getattr(engine, name)() for name in GETTERS.split()}
    engine.module[0].requires_grad_(False)
    facts["state"] = [list(engine.module_state_dict(exclude_frozen_parameters=is_set)) for is_set in (False, True)]
    facts["ranks"] = engine.mp_world_size, dist.get_process_group_ranks(engine.data_parallel_group)
    with torch_autocast.autocast_if_enabled(engine):
        facts["product"] = (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
    facts["modules"] = torch_autocast.get_default_autocast_lower_precision_modules()
    engine.destroy()
    return facts


def tensors(_):
    from deepspeed.runtime import utils

    facts = {}
    for numel in (6, 9):
        parts = utils.PartitionedTensor(torch.arange(float(numel)).view(3, -1), dist.group.WORLD)
        sent = utils.PartitionedTensor.from_meta(parts.to_meta(), parts.data(), dist.group.WORLD)
        full = (parts if numel % 2 else sent).full()  # DeepSpeed cannot gather uneven parts that were sent.
        facts[numel] = parts.to_meta().tolist(), full.tolist(), sent.local_size(), sent.full_size()
    mpu = SimpleNamespace(get_model_parallel_group=lambda: dist.group.WORLD)
    values = [torch.tensor([3.0, 4.0]) if dist.get_rank() else torch.tensor([12.0])]
    facts["norms"] = [utils.get_global_norm_of_tensors(values, order, mpu).item() for order in (2, torch.inf)]
    facts["clip"] = utils.clip_tensors_by_global_norm(values, 6.5, mpu=mpu, eps=0).item(), values[0].tolist()
    faulty = [torch.tensor([1.0, value]) for value in (0, torch.inf, torch.nan)]
    facts["faults"] = [(bool(utils.has_inf_or_nan(x)), utils.get_global_norm_of_tensors([x]).item()) for x in faulty]
    return facts


def functions(folder):
    from deepspeed import comm
    from deepspeed.launcher import runner
    from deepspeed.runtime import config_utils, utils
    from deepspeed.runtime.zero.utils import is_zero_param
    from deepspeed.utils import bwc, timer, z3_leaf_module
    from deepspeed.utils import logging as logs
    from deepspeed.utils.z3_leaf_module import set_z3_leaf_modules

    utils.set_random_seed(3)
    utils.ensure_directory_exists(path := folder / f"deep/{dist.get_rank()}/report.json")
    logs.print_json_dist({"a": 1}, [-1], path)
    with pytest.raises(ValueError, match="'a'"):
        json.loads('{"a": 1, "a": 2}', object_pairs_hook=config_utils.dict_raise_error_on_duplicate_keys)
    with pytest.raises(RuntimeError):
        utils.get_only_unique_item([1, 2])
    old = SimpleNamespace(get_slice_parallel_rank=lambda: 3, get_model_parallel_world_size=lambda: 4)
    old.get_model_parallel_group, old.get_pipe_parallel_group = (lambda: "tensor"), (lambda: "pipeline")
    model = nn.Sequential(nn.Linear(1, 1))
    set_z3_leaf_modules(model, [nn.Linear])
    scattered = torch.empty(1)
    comm.reduce_scatter_tensor(scattered, torch.tensor([1.0, 2.0]))
    with utils.noop_context():
        return {
            "seeds": (random.random(), numpy.random.rand(), torch.rand(1).item()),
            "report": json.loads(path.read_text()),
            "keys": [config_utils.get_scalar_param({"a": 1}, key, 2) for key in "ab"],
            "text": utils.noop_decorator(utils.call_to_str)("f", 1, b="c"),
            "item": utils.get_only_unique_item([4, 4]),
            "means": (timer.trim_mean([9, 1, 2, 4, 100], 0.2), timer.trim_mean([], 0.1)),
            "hosts": runner.encode_world_info(runner.parse_resource_filter({"a": [0, 2], "b": [1]}, "a:2@b")),
            "mpu": [getattr(bwc, name)(mpu) for name in dir(bwc) if name.startswith("bwc_") for mpu in (None, old)],
            "leaves": (z3_leaf_module(model), z3_leaf_module(model[0])),
            "kinds": (is_zero_param(model[0].weight), utils.is_model_parallel_parameter(model[0].weight)),
            "comm": (scattered.item(), comm.get_world_group().size(), comm.get_all_ranks_from_group(dist.new_group())),
            "has": (comm.has_all_gather_into_tensor(), comm.has_reduce_scatter_tensor()),
        }


def answers(folder):
    return {f"{each.__name__}: {key}": v for each in (getters, tensors, functions) for key, v in each(folder).items()}


def test_the_answers_are_deepspeeds(tmp_path):
    ranks = zip(run_on_redirected_ranks(answers, tmp_path), run_on_real_deepspeed(answers, tmp_path), strict=True)
    for ours, theirs in ranks:
        assert {key: (value, theirs[key]) for key, value in ours.items() if value != theirs[key]} == {}


def scale_and_split():
    engines = [start(dsbackend, 1, fp16={"enabled": True, "loss_scale": scale}) for scale in (0, 8)]
    assert [engine.dynamic_loss_scale() for engine in engines] == [True, False]
    assert engines[0].get_batch_info() == (12, 6, 1)
    mpu = dsbackend.parallel.initialize_model_parallel(tensor_parallel_size=2)
    config = {"train_micro_batch_size_per_gpu": 1}
    engine = dsbackend.initialize(model=dsbackend.parallel.ColumnParallelLinear(2, 4), config=config, mpu=mpu)[0]
    return engine.get_tensor_parallel_rank(), engine.get_model_parallel_rank()


def test_getters_follow_the_loss_scale_and_the_layout():
    assert run_on_ranks(scale_and_split) == [(0, 0), (1, 1)]


def print_and_log():
    from deepspeed.runtime.utils import get_ma_status, memory_status
    from deepspeed.utils import logging as logs

    level = logs.get_current_level()
    with contextlib.redirect_stdout(io.StringIO()) as out:
        logs.logger.addHandler(handler := logging.StreamHandler(out))
        logs.set_log_level_from_string("warning")
        logs.log_dist("too low", [-1])
        logs.log_dist("logged", [1], logging.ERROR)
        logs.warning_once("once")
        logs.warning_once("once")
        logs.logger.removeHandler(handler)
        logs.logger.setLevel(level)
        logs.print_dist("printed", [0])
        logs.LoggerFactory.create_logger("a user's", logging.INFO).info("made")
        memory_status("measured", print_rank=1)
    assert get_ma_status() == 0  # There is no GPU.
    words = ("too low", "logged", "once", "printed", "made", "measured: host")
    return [out.getvalue().count(word) for word in words]


def test_messages_appear_on_the_chosen_ranks():
    assert run_on_redirected_ranks(print_and_log) == [[0, 0, 1, 1, 1, 0], [0, 1, 1, 0, 1, 1]]


def use_the_accelerator():
    accelerator = dsbackend.get_accelerator()
    before = accelerator.memory_allocated()
    tensor = torch.ones(1024, device=accelerator.current_device_name())
    assert accelerator.on_accelerator(tensor)
    assert not accelerator.on_accelerator(torch.ones(1))
    assert before + tensor.nbytes <= accelerator.memory_reserved() <= accelerator.max_memory_reserved()
    assert 0 < accelerator.available_memory() <= accelerator.total_memory()
    assert (torch.bfloat16 in accelerator.supported_dtypes()) == accelerator.is_bf16_supported()
    accelerator.manual_seed_all(5)
    assert accelerator.initial_seed() == 5
    accelerator.lazy_call(lambda: tensor.add_(1))
    assert tensor.sum().item() == 2048
    accelerator.set_visible_devices_envs(variables := {}, [1, 3])
    assert variables == {"CUDA_VISIBLE_DEVICES": "1,3"}


def test_the_accelerator_answers_for_the_gpu():
    run_on_gpu(use_the_accelerator)


def ask_the_builders():
    import deepspeed
    from deepspeed.ops import op_builder

    accelerator = deepspeed.get_accelerator()
    assert accelerator.get_op_builder("FlashAttentionBuilder") is accelerator.create_op_builder("Builder") is None
    assert accelerator.op_builder_dir() == op_builder.__name__
    for name in (name for name in dir(op_builder) if name.endswith("Builder") and name != "OpBuilder"):
        builder = accelerator.create_op_builder(name)
        assert type(builder) is getattr(op_builder, name)
        if not builder.is_compatible():
            with pytest.raises(UnsupportedError, match=builder.name):
                builder.load()
        elif builder.PROVIDED_BY.startswith("deepspeed."):
            assert callable(deepspeed.compression.helper.recursive_getattr(deepspeed, builder.PROVIDED_BY[10:]))


def test_a_builder_names_what_does_its_job_or_refuses():
    run_on_redirected_ranks(ask_the_builders)


def change_the_autocast():
    engine = start(dsbackend, 1, torch_autocast={"enabled": True, "dtype": "bfloat16"})
    autocast.init_autocast_params(engine, torch.bfloat16, None)
    for change in ((torch.float16, None), (torch.bfloat16, ["torch.nn.Embedding"])):
        with pytest.raises(UnsupportedError, match="Set torch_autocast"):
            autocast.init_autocast_params(engine, *change)


def test_an_engines_autocast_cannot_be_changed():
    run_on_ranks(change_the_autocast)


def follow_the_state():
    engine = start(dsbackend, 3, bf16={"enabled": True})
    train(engine)
    kinds = ["lp_params", "hp_params", "optim_states"]
    for moved in kinds:
        engine.offload_states([moved])
        found = {kind: {device.type for device in get_state_devices(engine, kind)} for kind in kinds}
        assert found == {kind: {"cpu" if kind == moved else "cuda"} for kind in kinds}
        engine.reload_states()


def test_the_devices_of_offloaded_state_are_reported():
    run_on_gpu(follow_the_state)


def gather_a_tensor_parallel_weight():
    from deepspeed.module_inject.layers import GatherReplacedLayerParams, set_autotp_mode

    set_autotp_mode(training=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6))
    weight = model[0].weight.detach().clone()
    rules = {"use_default_specs": False, "layer_specs": [{"patterns": [r"0\.weight"], "partition_type": "column"}]}
    config = {"train_micro_batch_size_per_gpu": 1, "tensor_parallel": {"autotp_size": 2, "partition_config": rules}}
    engine = dsbackend.initialize(model=model, config=config)[0]
    assert engine.zero_gather_16bit_weights_on_model_save()  # Or Accelerate would save no model.
    param = model[0].weight
    param.gather_params([param])
    assert torch.equal(param, weight)
    param.data.mul_(2)
    param._tp_partition([param])
    assert param.shape == (3, 4)
    with GatherReplacedLayerParams(param, model[0]):
        assert torch.equal(param, 2 * weight)


def test_a_tensor_parallel_weight_is_gathered_by_hand():
    run_on_redirected_ranks(gather_a_tensor_parallel_weight)


def save(folder, stage):
    import deepspeed

    engine = start(deepspeed, stage)
    train(engine)
    engine.save_checkpoint(folder, "tag")
    engine.destroy()


def read_files(tag):
    from deepspeed.utils import zero_to_fp32

    return zero_to_fp32.parse_optim_states(zero_to_fp32.get_optim_files(tag), tag), zero_to_fp32.get_model_state_files(
        tag
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_files_are_read_as_it_reads_them(tmp_path, stage):
    run_on_real_deepspeed(save, tmp_path, stage)
    ours, theirs = (
        run(read_files, str(tmp_path / "tag"))[0] for run in (run_on_redirected_ranks, run_on_real_deepspeed)
    )
    torch.testing.assert_close(ours[0][2], theirs[0][2], rtol=0, atol=0)
    assert (ours[0][:2], ours[1]) == ((stage, 2), theirs[1])


def convert(*args):
    from deepspeed.utils import zero_to_torch

    dist.barrier()
    zero_to_torch.main(args)  # Both ranks write the one folder at once.


def test_a_checkpoint_is_converted_to_a_chosen_dtype(tmp_path):
    run_on_redirected_ranks(save, tmp_path, 3)
    run_on_redirected_ranks(convert, str(tmp_path), str(tmp_path / "out"), "--dtype", "bfloat16")
    lazy = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path, lazy_mode=True)
    expected = {name: value.bfloat16() for name, value in zero_to_fp32.to_torch_tensor(lazy).items()}
    torch.testing.assert_close(torch.load(tmp_path / "out/pytorch_model.bin"), expected, rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="checkpoint export"):
        zero_to_fp32.parse_optim_states(zero_to_fp32.get_optim_files(tmp_path / "tag"), tmp_path / "tag")
