"""The names that the manual of a release shows keep working. Add to the list, and never take from it."""

import inspect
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


def is_ours(value):
    module = inspect.getmodule(value)
    return module is not None and module.__name__.startswith("dsbackend")


def test_every_released_name_that_we_define_has_a_docstring():
    values = {name: pkgutil.resolve_name(name) for name in NAMES}
    ours = {name: value for name, value in values.items() if is_ours(value)}
    assert len(ours) > 100
    assert [name for name, value in ours.items() if not value.__doc__] == []
