"""The batch-size triangle: total = micro-batch x accumulation steps x data-parallel ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from dsbackend.errors import ConfigError

if TYPE_CHECKING:
    from dsbackend.config.root import Config

TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"


class BatchSizes(NamedTuple):
    train_batch_size: int
    micro_batch_size: int
    accumulation_steps: int


def solve_batch_sizes(config: Config, dp: int) -> BatchSizes:
    """Derive the sizes that the config leaves out. Accumulation is 1 unless it is given or follows from the rest."""
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    steps = config.gradient_accumulation_steps
    ranks = f"data-parallel ranks ({dp})"

    if total is None:
        if micro is None:
            raise _unsolvable(config)
        return BatchSizes(micro * (steps or 1) * dp, micro, steps or 1)

    if micro is None:
        factors = f"{STEPS} ({steps}) x {ranks}" if steps else f"the number of {ranks}"
        return BatchSizes(total, _divide(config, total, (steps or 1) * dp, factors), steps or 1)

    if steps is None:
        return BatchSizes(total, micro, _divide(config, total, micro * dp, f"{MICRO} ({micro}) x {ranks}"))

    expected = micro * steps * dp
    if total != expected:
        raise config.error(
            TOTAL,
            total,
            f"But {MICRO} ({micro}) x {STEPS} ({steps}) x {ranks} is {expected}. "
            f"Set {TOTAL} to {expected}, or leave it out and it will be derived.",
        )
    return BatchSizes(total, micro, steps)


def _divide(config: Config, total: int, divisor: int, factors: str) -> int:
    quotient, remainder = divmod(total, divisor)
    if remainder:
        nearest = " or ".join(str(count * divisor) for count in (quotient, quotient + 1) if count)
        raise config.error(TOTAL, total, f"It should be a multiple of {factors}, such as {nearest}.")
    return quotient


def _unsolvable(config: Config) -> ConfigError:
    for key in (MICRO, TOTAL):
        if key in config.auto_keys:
            return config.error(
                key,
                "auto",
                "A client such as the Hugging Face Trainer fills that in, but none has. "
                f"Write a number for {MICRO} or {TOTAL}.",
            )
    return ConfigError(f'{config.source}: neither {TOTAL} nor {MICRO} is given. Add one, such as "{MICRO}": 1.')
