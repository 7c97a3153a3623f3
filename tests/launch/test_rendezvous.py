"""The rendezvous takes its own state from the store, and no other pickle."""

import pickle

import pytest
from torch.distributed import HashStore
from torch.distributed.elastic.rendezvous import RendezvousParameters, RendezvousStateError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler

from dsbackend.launch.rendezvous import CheckedBackend


def test_a_node_joins_and_leaves(monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    store = HashStore()
    settings = RendezvousParameters("c10d", "127.0.0.1", "run", 1, 1, local_addr="127.0.0.1")
    handler = create_handler(store, CheckedBackend(store, "run"), settings)
    assert handler.next_rendezvous().world_size == 1
    assert handler.shutdown()


def test_a_state_that_names_a_function_is_refused():
    store = HashStore()
    C10dRendezvousBackend(store, "run").set_state(pickle.dumps(print))
    backend = CheckedBackend(store, "run")
    for read in (backend.get_state, lambda: backend.set_state(b"")):
        with pytest.raises(RendezvousStateError, match=r"builtins\.print"):
            read()
