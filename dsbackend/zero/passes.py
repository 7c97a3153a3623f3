"""What an engine is doing: its phase, and the state that lives for one forward or one backward."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from dsbackend.errors import UsageError
from dsbackend.zero.gradient import Gradient


class Phase(Enum):
    IDLE = auto()
    FORWARD = auto()  # Only stage 3 follows a forward. A recomputation counts as part of its backward.
    BACKWARD = auto()
    CLOSED = auto()  # It is final: the engine was destroyed or replaced, or a pipeline's batch failed.

    def move_to(self, new: "Phase") -> "Phase":
        """Return `new`, or raise if it cannot follow this phase."""
        if new is Phase.CLOSED or (self is not Phase.CLOSED and (self is Phase.IDLE) != (new is Phase.IDLE)):
            return new
        raise UsageError(
            f"The engine cannot go from {self.name.lower()} to {new.name.lower()}. Call `engine.backward` after the "
            "forward has returned, and not from within the model or one of its hooks."
        )


class ActiveChunk(NamedTuple):
    """The one of a pipeline stage's chunks that a pass runs through. It saves work, and changes no result."""

    name: str
    gradients: Collection[Gradient]


@dataclass
class Pass:
    """One outermost call of a module, or one backward."""

    only: ActiveChunk | None = None
    builds_graph: bool = False
    has_gradients: bool = False  # Whether it has added to any `param.grad`, which `torch.autograd.grad` does not.
    is_partial: bool = False  # Whether it is a backward-input. That reduces nothing, since a backward-weight follows.


@dataclass
class BackwardPass(Pass):
    is_last: bool = False  # Whether an update follows.
    is_direct: bool = False  # Whether user code called `loss.backward()` itself, so that no engine scaled the loss.
    is_secondary: bool = False  # Whether it started in another engine. See Note [Several engines in one backward].
    has_seen_graph: bool = False  # Whether stage 3 has asked autograd which units it will reach.

    def must_reduce(self, gradient: Gradient) -> bool:
        """Whether this bucket is reduced, if the pass reduces at all."""
        return self.only is None or gradient in self.only.gradients or self.is_last
