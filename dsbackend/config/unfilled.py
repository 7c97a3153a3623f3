"""Keys that still say "auto" when an engine is to train. Where the result depends on one, no default stands in."""

from collections.abc import Iterator

from dsbackend.config.effects import would_apply
from dsbackend.config.keys import Path, Setting
from dsbackend.config.root import STEPS, Config
from dsbackend.errors import ConfigError

# These keys, and all below them, decide only speed, memory, logs and files. A new key counts until it is listed here.
_SAME_RESULT = (
    ("zero_optimization",),
    ("activation_checkpointing",),
    ("checkpoint",),
    ("pipeline",),
    ("dsbackend",),
    ("data_types", "param_dtype"),
    ("tensorboard",),
    ("csv_monitor",),
    ("wandb",),
    ("comms_logger",),
    ("flops_profiler",),
    ("steps_per_print",),
    ("wall_clock_breakdown",),
    ("memory_breakdown",),
    ("dump_state",),
    ("log_level",),
    ("disable_python_gc",),
    # Either follows from the other, and `Config.batch_sizes` refuses a config that has neither.
    ("train_batch_size",),
    ("train_micro_batch_size_per_gpu",),
)


def keys_to_fill(config: Config, has_optimizer: bool = False, has_scheduler: bool = False) -> list[str]:
    """The "auto" keys that decide the result of training. The user's own optimizer or scheduler wins over ours."""
    unused: list[Path] = [*_SAME_RESULT, *_implied(config)]
    unused += [(name,) for name, is_given in (("optimizer", has_optimizer), ("scheduler", has_scheduler)) if is_given]

    def decides(setting: Setting) -> bool:
        return would_apply(setting, config) and not any(setting.path[: len(path)] == path for path in unused)

    return [setting.key for setting in config.auto_settings if decides(setting)]


def check_filled(config: Config, has_optimizer: bool, has_scheduler: bool) -> None:
    """An engine without an optimizer, such as a reference model's, trains nothing and so needs none of these keys."""
    names_optimizer = config.optimizer or {"optimizer", "optimizer.type"} & set(config.auto_keys)
    if (has_optimizer or names_optimizer) and (keys := keys_to_fill(config, has_optimizer, has_scheduler)):
        raise ConfigError(
            f'{config.source}: {", ".join(keys)} {"is" if len(keys) == 1 else "are"} still "auto", and the result of '
            'training depends on that. The Hugging Face Trainer and Accelerate fill in "auto"; in any other program, '
            "write the value, or leave the key out for its default."
        )


def _implied(config: Config) -> Iterator[Path]:
    """The keys for which the rest of the config leaves one possible value."""
    if config.train_batch_size and config.train_micro_batch_size_per_gpu:
        yield (STEPS,)
    if config.bf16.enabled:
        yield ("fp16",)
    if config.fp16.enabled:
        yield ("bf16",)
