"""`deepspeed.utils.timer`."""

from dsbackend.observe.timers import SynchronizedWallClockTimer

__all__ = ["SynchronizedWallClockTimer"]
