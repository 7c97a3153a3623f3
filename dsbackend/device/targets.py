"""Offload targets: where a buffer may live, and which of them the config names."""

from enum import Enum
from pathlib import Path
from typing import NamedTuple

from dsbackend.config import Config
from dsbackend.config.offload import OffloadOptimizer, OffloadParam


class Tier(Enum):
    DEVICE = "none"
    HOST = "cpu"
    DISK = "nvme"


class OffloadTarget(NamedTuple):
    tier: Tier = Tier.DEVICE
    pinned: bool = True
    folder: Path | None = None  # For the disk.


DEVICE = OffloadTarget()


def target_of(section: OffloadOptimizer | OffloadParam, key: str, config: Config) -> OffloadTarget:
    tier = Tier(section.device)
    if tier is not Tier.DISK:
        return OffloadTarget(tier, section.pin_memory)
    if not section.nvme_path:
        advice = 'It should be a folder on a fast local disk, since the device is "nvme".'
        raise config.error(f"zero_optimization.{key}.nvme_path", section.nvme_path, advice)
    return OffloadTarget(tier, section.pin_memory, Path(section.nvme_path).expanduser().absolute())
