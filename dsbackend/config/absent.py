"""Sections of features that dsbackend lacks. All that is read from one is whether it is switched on."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from dsbackend.config.section import Section, tuning
from dsbackend.config.values import Count, Names, as_bool


class Feature(BaseModel):
    """A section that its `enabled` key switches on."""

    model_config = ConfigDict(frozen=True)

    enabled: bool = False

    def __bool__(self) -> bool:
        return self.enabled

    @classmethod
    def switch_in(cls, given: Any) -> Any:
        """Return what stands for `enabled` in the section as written."""
        if not isinstance(given, Mapping):
            return given
        return given["enabled"] if "enabled" in given else cls._on_without_switch(given)

    @staticmethod
    def _on_without_switch(given: Mapping[str, Any]) -> bool:
        return False


class FeatureByPresence(Feature):
    """A section that is on as soon as it is there."""

    @staticmethod
    def _on_without_switch(given: Mapping[str, Any]) -> bool:
        return True


class FeatureWithParts(Feature):
    """A section that is on if any part of it, at any depth, is enabled."""

    @staticmethod
    def _on_without_switch(given: Mapping[str, Any]) -> bool:
        parts = [part for part in given.values() if isinstance(part, Mapping)]
        return any(as_bool(FeatureWithParts.switch_in(part)) for part in parts)


_DEEPCOMPILE = "Belongs to `deepcompile`."
_USE_ENGINE_COMPILE = "DeepSpeed has dropped this key too. Remove it and call engine.compile(backend=...)."


class Compile(Section):
    strict = True
    hints: ClassVar = dict.fromkeys(("enabled", "disable", "backend", "kwargs"), _USE_ENGINE_COMPILE)

    deepcompile: bool = tuning(False, "`engine.compile()` compiles as usual, with the same result.")
    passes: Names | None = tuning(None, f"{_DEEPCOMPILE} `autosp` and `autotp` split the work, and are refused.")
    autoep_non_moe: bool = tuning(False, _DEEPCOMPILE)
    free_activation: bool = tuning(False, _DEEPCOMPILE)
    free_activation_threshold: Count = tuning(10 * 1024 * 1024, _DEEPCOMPILE)
    offload_activation: bool = tuning(False, _DEEPCOMPILE)
    offload_activation_pin_memory: bool = tuning(True, _DEEPCOMPILE)
    offload_opt_states: bool = tuning(False, _DEEPCOMPILE)
    offload_parameters: bool = tuning(False, _DEEPCOMPILE)
    double_buffer: bool = tuning(True, _DEEPCOMPILE)
    symmetric_memory: bool = tuning(False, _DEEPCOMPILE)
    debug_log: bool = tuning(False, _DEEPCOMPILE)
    sync_before_reduce: bool = tuning(False, _DEEPCOMPILE)
    sync_after_reduce: bool = tuning(False, _DEEPCOMPILE)
    sync_before_allgather: bool = tuning(False, _DEEPCOMPILE)
    sync_after_allgather: bool = tuning(False, _DEEPCOMPILE)
    keep_int_input_tensors: bool = tuning(True, _DEEPCOMPILE)
    keep_all_input_tensors: bool = tuning(False, _DEEPCOMPILE)

    @property
    def is_on(self) -> bool:
        return self.deepcompile
