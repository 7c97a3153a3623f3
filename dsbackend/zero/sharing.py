"""Sending the new weights to their replicas while the update goes on."""

from collections import deque
from collections.abc import Iterable, Iterator

from dsbackend.distributed.group import Work
from dsbackend.zero.bucket import Bucket

_MAX_GATHERS_IN_FLIGHT = 2


def share_in_turn(updated: Iterable[Bucket]) -> Iterator[Bucket]:
    """Send each bucket's new weights to its replicas while the next is updated. Yields it when they have arrived."""
    in_flight: deque[tuple[Bucket, Work]] = deque()
    for bucket in updated:
        if (work := bucket.share_update()) is None:
            yield bucket
            continue
        in_flight.append((bucket, work))
        if len(in_flight) > _MAX_GATHERS_IN_FLIGHT:
            oldest, work = in_flight.popleft()
            work.wait()
            yield oldest
    for bucket, work in in_flight:
        work.wait()
        yield bucket
