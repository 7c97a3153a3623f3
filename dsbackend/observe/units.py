"""Numbers as people read them. The `*_to_string` functions give the same text as DeepSpeed's."""

from collections.abc import Sequence

_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1.0, "m": 1e-3, "u": 1e-6}


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    """Write a number with a metric prefix.

    Args:
        num: The number.
        units: The prefix to use, such as "M". By default it follows from the number.
        precision: The most decimals to show.

    Returns:
        Text such as "1.23 K".
    """
    if units is None:
        units = next((prefix for prefix, size in _PREFIXES.items() if num >= size), "u" if num else "")
    return f"{round(num / _PREFIXES.get(units, 1.0), precision):g} {units}"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    """Like `number_to_string`, with the unit "FLOPS"."""
    return number_to_string(flops, units, precision) + "FLOPS"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    """Like `number_to_string`, with the unit "MACs"."""
    return number_to_string(macs, units, precision) + "MACs"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    """Like `number_to_string`, with the unit "s"."""
    return number_to_string(duration, units, precision) + "s"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Like `number_to_string`, with "B" for billions in place of "G"."""
    return number_to_string(params_num, "G" if units == "B" else units, precision).replace("G", "B").strip()


def size_to_string(num_bytes: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if num_bytes >= size:
            return f"{num_bytes / size:.2f} {unit}"
    return f"{num_bytes:.0f} B"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines in which the first column is aligned left and the others right."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([first.ljust(first_width), *map(str.rjust, rest, widths)]) for first, *rest in rows]
