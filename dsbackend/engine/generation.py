"""`hybrid_engine`: a stage 3 model that gathers its weights once for all the tokens of a `generate`."""

from functools import update_wrapper
from typing import Any

from torch import nn

from dsbackend.config import Config
from dsbackend.zero.gathered import GatheredParameters
from dsbackend.zero.runtime import Runtime


class _GatheredGenerate:
    """Stands on the model, and not on the engine, because programs call `engine.module.generate` too."""

    def __init__(self, model: nn.Module) -> None:
        generate: Any = model.generate
        self._generate = generate
        update_wrapper(self, generate, updated=())
        self._model = model
        self._was_assigned = "generate" in vars(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with GatheredParameters(self._model.parameters()):
            return self._generate(*args, **kwargs)

    def remove(self) -> None:
        attributes = vars(self._model)
        if attributes.get("generate") is self:
            del attributes["generate"]
            if self._was_assigned:
                attributes["generate"] = self._generate


def gather_around_generate(model: nn.Module, config: Config, runtime: Runtime) -> None:
    """Wrap the model's `generate` until the runtime closes, if the config asks for that and it would save anything."""
    is_asked = config.hybrid_engine.enabled and config.hybrid_engine.pin_parameters
    if is_asked and config.zero_optimization.stage == 3 and hasattr(model, "generate"):
        vars(model)["generate"] = generate = _GatheredGenerate(model)
        runtime.call_on_close(generate.remove)
