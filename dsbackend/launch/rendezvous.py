"""Where torch's rendezvous keeps its state: in the launcher's store, which anybody on the network can write to."""

import io
import pickle
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousStateError, dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

_DATA_CLASSES = {
    dynamic_rendezvous.__name__: ("_RendezvousState", "_NodeDesc"),
    "datetime": ("datetime", "timedelta", "timezone"),
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _DATA_CLASSES.get(module, ()):
            raise RendezvousStateError(f"The state of the rendezvous names {module}.{name}, which no node has written.")
        return super().find_class(module, name)


class CheckedBackend(C10dRendezvousBackend):
    """torch unpickles what these methods return, so it gets only a state that can run no code."""

    def get_state(self) -> Any:
        return _checked(super().get_state())

    def set_state(self, state: bytes, token: Any = None) -> Any:
        return _checked(super().set_state(state, token))


def _checked(answer: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
    if answer is not None:
        _DataUnpickler(io.BytesIO(answer[0])).load()
    return answer
