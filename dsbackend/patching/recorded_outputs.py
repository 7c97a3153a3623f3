"""The hooks by which transformers records `hidden_states`, `attentions` and the like. They stay once they are made."""

from collections.abc import Callable
from typing import Any


def recorded_output_index(hook: Callable[..., Any]) -> int | None:
    """Which of its module's outputs the hook records, or None if it is any other hook."""
    if getattr(hook, "__name__", "") != "output_capturing_hook" or not hook.__module__.startswith("transformers."):
        return None
    cell = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True)).get("index")
    return None if cell is None else cell.cell_contents
