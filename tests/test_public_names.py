"""The names that the manual of a release shows keep working. Add to the list, and never take from it."""

import pkgutil
from pathlib import Path

NAMES = (Path(__file__).parent / "data" / "public_names.txt").read_text().split()


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_released_name_resolves():
    assert len(NAMES) > 100
    assert [name for name in NAMES if not resolves(name)] == []
    assert not resolves("dsbackend.zero:Nothing")
