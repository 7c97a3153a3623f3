from tests.support.ranks import run_on_redirected_ranks
from tests.support.real_deepspeed import run_on_real_deepspeed

PUBLIC = {
    "ops.adam": ["FusedAdam", "DeepSpeedCPUAdam"],
    "ops.adam.fused_adam": ["FusedAdam"],
    "ops.adam.cpu_adam": ["DeepSpeedCPUAdam"],
    "ops.lamb": ["FusedLamb"],
    "ops.lion": ["FusedLion", "DeepSpeedCPULion"],
    "ops.adagrad": ["DeepSpeedCPUAdagrad"],
    "runtime.lr_schedules": ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"],
    "runtime.dataloader": ["RepeatingLoader"],
    "profiling.flops_profiler": ["FlopsProfiler", "get_model_profile", "number_to_string"],
}


def describe_public_names():
    import importlib
    import inspect

    described = {}
    for path, names in PUBLIC.items():
        for name in names:
            arguments = inspect.signature(getattr(importlib.import_module(f"deepspeed.{path}"), name)).parameters
            # Empty containers and None all say "nothing given".
            described[path, name] = [
                (argument.name, argument.default or None)
                for argument in arguments.values()
                if argument.kind is not argument.KEYWORD_ONLY
            ]

    from deepspeed.profiling.flops_profiler import duration_to_string, macs_to_string, params_to_string
    from deepspeed.runtime.lr_schedules import VALID_LR_SCHEDULES
    from deepspeed.utils.timer import SynchronizedWallClockTimer

    numbers = (0, 2e-7, 0.0123, 999, 1234.5, 7e9, 3e15)
    texts = [show(number) for show in (duration_to_string, macs_to_string, params_to_string) for number in numbers]
    return described, texts, VALID_LR_SCHEDULES, SynchronizedWallClockTimer()("unused").elapsed()


def test_arguments_and_defaults_are_deepspeeds():
    assert run_on_redirected_ranks(describe_public_names) == run_on_real_deepspeed(describe_public_names)
