"""The names that DeepSpeed programs use beside the engine, and what happens to those that we lack."""

import argparse
import importlib.util
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.commands import DSBACKEND, run_command
from tests.support.ranks import run_on_redirected_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

# As DeepSpeed-Chat, OpenRLHF, LLaVA, FastChat, LLaMA-Factory and the clients' GPU-only branches spell them.
NAMES = [
    "DeepSpeedConfig",
    "DeepSpeedOptimizer",
    "OnDevice",
    "accelerator.real_accelerator.get_accelerator",
    "comm.comm.init_distributed",
    "comm.is_initialized",
    "compression.helper.recursive_setattr",
    "ops.lion.DeepSpeedCPULion",
    "runtime.config.DeepSpeedConfigError",
    "runtime.utils.move_to_device",
    "runtime.utils.see_memory_usage",
    "runtime.zero.config.ZeroStageEnum",
    "runtime.zero.offload_config.OffloadStateTypeEnum",
    "runtime.zero.partition_parameters.PartitionedParamStatus",
    "runtime.zero.stage3.GatheredParameters",
    "utils.init_on_device.OnDevice",
    "utils.logging.log_dist_once",
    "utils.nvtx.instrument_w_nvtx",
    "utils.tensor_fragment.safe_get_full_grad",
    "zero.partition_parameters.ZeroParamStatus",
]
CONFIG = {
    "train_batch_size": 12,
    "gradient_accumulation_steps": 2,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "stage3_prefetch_bucket_size": 77},
}


def test_the_import_is_quick_and_leaves_no_trace(tmp_path):
    code = (
        "import os, sys, threading; before = dict(os.environ); import deepspeed; "
        "print('torch' in sys.modules, threading.active_count(), dict(os.environ) == before); "
        "from deepspeed import DeepSpeedEngine; import torch; "  # As every `unwrap_model` of Accelerate does.
        "print(torch.cuda.is_initialized(), torch.distributed.is_initialized(), threading.active_count(), "
        "'RANK' in os.environ)"
    )
    output = run_command([*DSBACKEND, "exec", sys.executable, "-c", code], tmp_path)
    assert output == (0, "False 1 True\nFalse False 1 False\n")


def reach_as_attributes():
    from operator import attrgetter

    import deepspeed

    return [attrgetter(name)(deepspeed).__name__ for name in NAMES]


def test_names_are_reached_after_a_bare_import():
    assert len(run_on_redirected_ranks(reach_as_attributes)[0]) == len(NAMES)


def error_of(statement):
    try:
        exec(f"import deepspeed; {statement}", {})
    except (ImportError, AttributeError, NotImplementedError) as error:
        return str(error)
    return "no error"


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("deepspeed.init_inference(None)", "deepspeed.init_inference"),
        ("from deepspeed import init_inference", "deepspeed.init_inference"),
        ("import deepspeed.inference.engine", "deepspeed.inference"),
        ("from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine", "deepspeed.runtime.hybrid_engine"),
        ("from deepspeed.runtime.utils import CheckOverflow", "deepspeed.runtime.utils.CheckOverflow"),
        ("from deepspeed.sequence.auto_sp import auto_wrap_model_for_sp", "deepspeed.sequence.auto_sp"),
        ("from deepspeed.runtime.pipe.schedule import ForwardPass", "deepspeed.runtime.pipe.schedule"),
        ("deepspeed.get_accelerator().create_graph()", "create_graph"),
        ("deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3.step = None", "step"),
    ],
)
def test_what_we_lack_says_so(statement, name):
    message = run_on_redirected_ranks(error_of, statement)[0]
    assert "dsbackend" in message
    assert "does not have" in message
    assert name in message


def probe():
    import deepspeed

    specs = [importlib.util.find_spec(f"deepspeed.{name}") is not None for name in ("inference", "runtime.utils")]
    return specs, [hasattr(deepspeed, name) for name in ("init_inference", "initialize")]


def test_probes_get_an_answer():
    assert run_on_redirected_ranks(probe)[0] == ([False, True], [False, True])


def read_everything():
    import deepspeed
    from deepspeed.runtime.lr_schedules import add_tuning_arguments
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    model = nn.Linear(5, 4)
    engine, optimizer, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG
    )
    methods = ("get_data_types", "zero_overlap_comm", "zero_prefetch_bucket_size", "zero_use_cpu_optimizer")
    facts = {name: getattr(engine, name)() for name in (*methods, "fp16_auto_cast", "use_node_local_storage")}
    keys = ("train_micro_batch_size_per_gpu", "world_size", "zero_enabled", "gradient_clipping", "optimizer_name")
    facts["configs"] = [[getattr(c, key) for key in keys] for c in (engine._config, deepspeed.DeepSpeedConfig(CONFIG))]
    facts["kinds"] = [isinstance(optimizer, kind) for kind in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3)]
    facts["summary"] = {key: model.weight.ds_summary()[key] for key in ("ds_numel", "ds_shape", "requires_grad")}
    facts["flags"] = vars(add_tuning_arguments(argparse.ArgumentParser()).parse_args(["--warmup_min_lr", "0.5"]))
    with deepspeed.OnDevice(torch.bfloat16, "meta"):
        layer = nn.BatchNorm1d(3)
    facts["on device"] = [(tensor.device, tensor.dtype) for tensor in layer.state_dict().values()][:4]
    gathered = torch.empty(2)
    deepspeed.comm.all_gather_into_tensor(output_tensor=gathered, tensor=torch.ones(1) * dist.get_rank())
    engine.destroy()
    return facts | {"gathered": gathered.tolist()}


def test_accessors_and_helpers_answer_as_deepspeed_does():
    assert run_on_redirected_ranks(read_everything) == run_on_real_deepspeed(read_everything)


class Initialized(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 3)
        self.skipped = nn.utils.skip_init(nn.Linear, 3, 7)
        self.held = self.skipped.weight.numel()
        self.apply(self.initialize)

    @staticmethod
    def initialize(module):
        for param in module.parameters(recurse=False):
            nn.init.constant_(param, len(param) + dist.get_rank())


def build_under_init():
    import deepspeed

    plain_apply = nn.Module.apply
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = Initialized()
    values = []
    for param in model.parameters():
        param.all_gather()
        values.append(param.unique().tolist())
        param.partition()
    return values, model.held, sum(param.numel() for param in model.parameters()), nn.Module.apply is plain_apply


def test_a_constructor_initializes_its_children_under_zero_init():
    assert run_on_redirected_ranks(build_under_init) == [([[3], [3], [7], [7]], 0, 0, True)] * 2


def edit_by_hand(has_been_updated):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        weight = nn.LayerNorm(5).weight
    weight.all_gather()
    weight.all_gather()
    weight.data.fill_(2)
    weight.partition(has_been_updated=has_been_updated)
    held = weight.numel()
    with deepspeed.zero.GatheredParameters(weight):
        return held, weight.unique().tolist()


@pytest.mark.parametrize(("has_been_updated", "value"), [(True, 2), (False, 1)])
def test_a_parameter_is_gathered_and_partitioned_by_hand(has_been_updated, value):
    assert run_on_redirected_ranks(edit_by_hand, has_been_updated) == [(0, [value])] * 2


def train_with_pauses(pauses):
    """As OpenRLHF lends the device to its generator between steps."""
    import deepspeed
    from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum

    torch.manual_seed(0)
    config = {**CONFIG, "optimizer": {"type": "AdamW"}}
    engine, *_ = deepspeed.initialize(model=nn.Linear(5, 4), config=config, args={"local_rank": dist.get_rank()})
    losses = []
    for _ in range(6):
        losses.append(engine(torch.ones(3, 5, dtype=torch.bfloat16, device=engine.device)).float().square().sum())
        engine.backward(losses[-1])
        engine.step()
        if pauses and engine.was_step_applied():
            engine.optimizer.offload_states(include=list(OffloadStateTypeEnum), device=OffloadDeviceEnum.cpu)
            engine.empty_partition_cache()
            engine.optimizer.reload_states()
    return [loss.item() for loss in losses]


def test_states_are_offloaded_through_the_optimizer():
    losses = run_on_redirected_ranks(train_with_pauses, True)
    assert losses == run_on_redirected_ranks(train_with_pauses, False)
    assert losses[0][-1] < losses[0][0]
