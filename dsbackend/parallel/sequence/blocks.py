"""Which queries see which keys, as blocks of the score matrix. It is arithmetic on ranges, and builds no mask."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

UNBOUNDED = 1 << 40


class Block(NamedTuple):
    """Query `i` sees the keys from `i - left` to `i + right` that are among `keys`."""

    queries: range
    keys: range
    left: int
    right: int

    @property
    def has_left_edge(self) -> bool:
        return self.queries[-1] - self.left > self.keys[0]

    @property
    def has_right_edge(self) -> bool:
        return self.queries[0] + self.right < self.keys[-1]

    def between_stripes(self, of_queries: int, of_keys: int, num_stripes: int) -> "Block":
        """The same for the tokens of two stripes, in their own numbering. See Note [Stripes] in ring.py."""

        def within(tokens: range, stripe: int) -> range:
            return range(-((stripe - tokens.start) // num_stripes), -((stripe - tokens.stop) // num_stripes))

        lead = of_queries - of_keys
        left, right = (self.left - lead) // num_stripes, (self.right + lead) // num_stripes
        return Block(within(self.queries, of_queries), within(self.keys, of_keys), left, right)

    def cut(self, starts: Iterable[int] = ()) -> Iterator["Block"]:
        """Parts that begin at these queries. Each query of a part sees a key, and each of its keys is seen."""
        first = max(self.queries.start, self.keys.start - self.right)
        stop = min(self.queries.stop, self.keys.stop + self.left)
        if first >= stop or not self.keys or self.left + self.right < 0:
            return
        for start, end in pairwise(sorted({first, stop, *(at for at in starts if first < at < stop)})):
            keys = range(max(self.keys.start, start - self.left), min(self.keys.stop, end + self.right))
            yield self._replace(queries=range(start, end), keys=keys)

    def cut_at_corner(self) -> Iterator["Block"]:
        """Parts whose right edge, if they have one, ends in their last key, as flash attention's does."""
        return self.cut([self.keys.stop - self.right])

    def cut_every(self, num_queries: int) -> Iterator["Block"]:
        return self.cut(self.queries[::num_queries])
