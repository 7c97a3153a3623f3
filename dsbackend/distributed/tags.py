"""The tags of all messages that the library sends on gloo or through shared memory.

Two messages between one pair of ranks match only if their tags are equal. Each kind of message has a range of its own,
so ranks that have diverged time out and never read each other's data as something else. Tags below 2**19 are left to
user code.
"""

ALL_TO_ALL = (1 << 20) - 1

# The caller's tag is added to each of these.
COLLECTIVE = 1 << 20
ALL_REDUCE_GATHER = 2 << 20  # The second phase of an all-reduce.
TENSOR = 4 << 20
RECEIVE_POSTED = 5 << 20

NEVER_SENT = (8 << 20) - 1

# A message of any length takes two tags: one for its head, and the next for the rest.
ALL_GATHER_JSON = 8 << 20
COLLECTIVE_CALL = ALL_GATHER_JSON + 2
_METADATA = COLLECTIVE_CALL + 2
_FLAGS = 16 << 20


def for_metadata(channel: int) -> int:
    return _METADATA + 2 * channel


def for_flags(num_bytes: int) -> int:
    """Gloo aborts the process on a message of the wrong length, so the length is part of the tag."""
    return _FLAGS + num_bytes
