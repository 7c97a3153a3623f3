"""The collective order by itself. Ranks are threads here, and the collectives are only recorded."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import or_
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from dsbackend.distributed import control
from dsbackend.zero.stage3.order import CollectiveOrder, Entry, OrderCursor

NUM_UNITS = 4


class Rank:
    """It is both the group and the collectives."""

    def __init__(self, rank, requests, barrier, prefetch):
        self.rank, self.requests, self.barrier, self.prefetch = rank, requests, barrier, prefetch
        self.order, self.started, self.exchanges, self.reserved, self.dirty = CollectiveOrder(), [], [], 0, set()

    def all_reduce_flags(self, bits, num_bits, label):
        assert bits.bit_length() <= num_bits
        self.requests[self.rank] = bits
        self.barrier.wait()
        result = reduce(or_, self.requests)
        self.barrier.wait()
        self.exchanges[-1] += 1
        return result

    def reserve(self, unit):
        self.started.append(Entry(False, unit))
        self.reserved += 1
        return True

    def unreserve(self, unit):
        self.reserved -= 1

    def prepare(self, unit):
        pass

    def reduce(self, unit):
        self.started.append(Entry(True, unit))
        was_dirty, self.dirty = unit in self.dirty, self.dirty - {unit}
        return was_dirty

    def run(self, passes):
        for needs in passes:
            self.exchanges.append(0)
            cursor = OrderCursor(self.order, "a pass", self, self, [1] * NUM_UNITS, self.prefetch)
            first = len(self.started)
            if self.rank == 0:
                cursor.begin()  # As a rank does whose first unit is cached.
            for entry in needs:
                self.dirty |= {entry.unit} if entry.is_reduction else set()
                cursor.advance_to(entry)
                assert entry in self.started[first:]
                assert not self.dirty
            cursor.finish(list)
            assert self.reserved == 0
        return self


def run(passes_by_rank, prefetch=2):
    world = len(passes_by_rank)
    requests, barrier = [0] * world, threading.Barrier(world, timeout=10)
    with mock.patch.object(control, "all_reduce_flags", Rank.all_reduce_flags), ThreadPoolExecutor(world) as pool:
        ranks = [Rank(rank, requests, barrier, prefetch) for rank in range(world)]
        return list(pool.map(Rank.run, ranks, passes_by_rank))


entries = st.builds(Entry, st.booleans(), st.integers(0, NUM_UNITS - 1))
three_passes = st.lists(st.lists(entries, max_size=6), min_size=3, max_size=3)


@settings(max_examples=40)
@given(st.lists(three_passes, min_size=1, max_size=3), st.integers(0, 3))
def test_whatever_ranks_need_they_start_the_same_operations_in_one_order(passes_by_rank, prefetch):
    first, *others = run(passes_by_rank, prefetch)
    for other in others:
        assert (other.started, other.order) == (first.started, first.order)


def gathers(*units):
    return [Entry(False, unit) for unit in units]


def test_a_steady_pass_costs_one_exchange():
    first, _ = run([[gathers(0, 1, 2)] * 3, [gathers(0, 3)] * 3])
    assert first.exchanges[1:] == [1, 1]


def test_the_order_follows_a_change_and_forgets_what_nobody_uses():
    (rank,) = run([[gathers(0, 2, 3), gathers(0, 1, 2, 3)]])
    assert rank.order.entries == gathers(0, 1, 2, 3)
    (rank,) = run([[gathers(0, 1, 2)] + [gathers(0, 2)] * 8])
    assert rank.order.entries == gathers(0, 2)
