"""A difficulty, such as a sequence length, that grows with the step."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

from dsbackend.errors import ConfigError, UsageError

_SCHEDULE_KEYS = {
    "fixed_linear": ("total_curriculum_step", "difficulty_step"),
    "fixed_root": ("total_curriculum_step", "difficulty_step", "root_degree"),
    "fixed_discrete": ("difficulty", "max_step"),
    "custom": (),
}


class CurriculumScheduler:
    """Gives the difficulty of each step. The program applies it to its batches.

    Args:
        config: Has `min_difficulty`, `max_difficulty`, `schedule_type` and `schedule_config`. The last has
            `total_curriculum_step` and `difficulty_step` for "fixed_linear", and `root_degree` too for "fixed_root".
            For "fixed_discrete" it has the lists `difficulty` and `max_step`, which is one shorter. "custom" has none.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        _require(config, "min_difficulty", "max_difficulty", "schedule_type")
        kind = config["schedule_type"]
        if kind not in _SCHEDULE_KEYS:
            raise ConfigError(f"The curriculum's schedule_type is {kind!r}. Use one of {', '.join(_SCHEDULE_KEYS)}.")
        schedule = config.get("schedule_config", {})
        _require(schedule, *_SCHEDULE_KEYS[kind])
        if kind == "fixed_discrete":
            if len(schedule["difficulty"]) != len(schedule["max_step"]) + 1:
                raise ConfigError("The curriculum needs one `max_step` for each `difficulty` but the last.")
        elif wrong := [key for key in _SCHEDULE_KEYS[kind] if not schedule[key] > 0]:
            raise ConfigError(f"The curriculum's {wrong[0]} is {schedule[wrong[0]]}. It should be above 0.")
        self.state = {key: config[key] for key in ("min_difficulty", "max_difficulty", "schedule_type")}
        self.state |= {"schedule_config": schedule, "current_difficulty": config["min_difficulty"]}
        self._custom: Callable[[int], int] | None = None

    def get_difficulty(self, global_steps: int) -> int:
        """Look a difficulty up.

        Args:
            global_steps: The step.

        Returns:
            Its difficulty.
        """
        kind = self.state["schedule_type"]
        schedule = self.state["schedule_config"]
        if kind == "custom":
            if self._custom is None:
                raise UsageError('A "custom" curriculum needs set_custom_get_difficulty first.')
            return self._custom(global_steps)
        if kind == "fixed_discrete":
            return schedule["difficulty"][bisect_left(schedule["max_step"], global_steps)]
        lowest = self.state["min_difficulty"]
        highest = self.state["max_difficulty"]
        unit = schedule["difficulty_step"]
        degree = schedule["root_degree"] if kind == "fixed_root" else 1
        progress = (global_steps / schedule["total_curriculum_step"]) ** (1 / degree)
        units = math.floor(lowest + (highest - lowest) * progress) // unit
        return min(max(units, math.ceil(lowest / unit)) * unit, highest)

    def update_difficulty(self, global_steps: int) -> int:
        """Move on to a step. Once the difficulty is at its maximum, it stays there.

        Args:
            global_steps: The step.

        Returns:
            The current difficulty.
        """
        if self.get_current_difficulty() < self.state["max_difficulty"]:
            self.set_current_difficulty(self.get_difficulty(global_steps))
        return self.get_current_difficulty()

    def get_current_difficulty(self) -> int:
        """Return the difficulty of the last update."""
        return self.state["current_difficulty"]

    def set_current_difficulty(self, difficulty: int) -> None:
        """Replace the difficulty of the last update."""
        self.state["current_difficulty"] = difficulty

    def set_custom_get_difficulty(self, schedule_function: Callable[[int], int]) -> None:
        """Give a "custom" schedule its function from the step to the difficulty."""
        self._custom = schedule_function

    def get_state(self) -> dict[str, Any]:
        """Return what a checkpoint should keep."""
        return self.state

    def set_state(self, state: dict[str, Any]) -> None:
        """Resume from a result of `get_state`."""
        self.state = state


def _require(section: Mapping[str, Any], *keys: str) -> None:
    if missing := [key for key in keys if key not in section]:
        raise ConfigError(
            f"The curriculum's config lacks {', '.join(missing)}. It has {', '.join(section) or 'no keys'}."
        )
