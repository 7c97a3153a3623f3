"""The error on a rank whose job has lost its store."""

from unittest.mock import Mock

from dsbackend.distributed import failure


def test_ranks_that_could_not_be_asked_are_not_blamed_and_the_store_is_tried_once(monkeypatch):
    store = Mock(side_effect=RuntimeError("Broken pipe"))
    monkeypatch.setattr(failure, "default_store", store)
    monkeypatch.setattr(failure, "dist", Mock(get_rank=lambda: 2, get_world_size=lambda: 4))
    message = str(failure.explain("a barrier", RuntimeError("connection closed")))
    assert message.startswith("Rank 2 could not finish a barrier. Rank 0 died") and "3" not in message
    assert store.call_count == 1
