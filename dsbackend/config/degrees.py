"""Degrees of parallelism: which ones fit a number of ranks."""


def divisors(count: int) -> list[int]:
    return [degree for degree in range(1, count + 1) if count % degree == 0]
