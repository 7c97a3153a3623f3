"""`add_tuning_arguments`: command-line flags for the schedulers."""

from argparse import ArgumentParser

from dsbackend.optim.schedulers import VALID_LR_SCHEDULES

_NUMBER_FLAGS: dict[str, dict[str, float]] = {
    "LRRangeTest": {"lr_range_test_min_lr": 0.001, "lr_range_test_step_rate": 1.0, "lr_range_test_step_size": 1000},
    "OneCycle": {
        "cycle_first_step_size": 1000,
        "cycle_first_stair_count": -1,
        "cycle_second_step_size": -1,
        "cycle_second_stair_count": -1,
        "decay_step_size": 1000,
        "cycle_min_lr": 0.01,
        "cycle_max_lr": 0.1,
        "decay_lr_rate": 0.0,
        "cycle_min_mom": 0.8,
        "cycle_max_mom": 0.9,
        "decay_mom_rate": 0.0,
    },
    "WarmupLR": {"warmup_min_lr": 0.0, "warmup_max_lr": 0.001, "warmup_num_steps": 1000},
    "WarmupCosineLR": {"warmup_min_ratio": 0.01, "cos_min_ratio": 0.01},
}


def add_tuning_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add flags for the schedulers' parameters. As in DeepSpeed, they are for the script to read, and not the engine.

    Args:
        parser: The script's parser.

    Returns:
        The same parser.
    """
    group = parser.add_argument_group("Learning-rate schedules")
    group.add_argument("--lr_schedule", help=f"one of {', '.join(VALID_LR_SCHEDULES)}")
    group.add_argument("--lr_range_test_staircase", action="store_true", help="for LRRangeTest")
    group.add_argument("--cycle_momentum", action="store_true", help="for OneCycle")
    group.add_argument("--warmup_type", default="log", help="for WarmupLR")
    for schedule, defaults in _NUMBER_FLAGS.items():
        for name, default in defaults.items():
            group.add_argument(f"--{name}", type=type(default), default=default, help=f"for {schedule}")
    return parser
