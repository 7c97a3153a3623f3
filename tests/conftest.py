import os

import pytest
from hypothesis import settings

from tests.support.ranks import TEST_DEVICE, close_shared_ranks, device_checks, prepare_device

prepare_device()  # Before any test module imports a library that looks for a GPU.

collect_ignore = ["frameworks"]  # Each file there needs an environment that `make test-frameworks` makes.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_ranks():
    yield
    close_shared_ranks()


@pytest.fixture
def cpp_kernels():
    """A machine without a compiler may go without the C++. CI may not, or a broken build would pass unnoticed."""
    from dsbackend_kernels import native

    if not native.load():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The C++ kernels are not built. Run `make setup`.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with device_checks():
        return (yield)


def pytest_configure(config):
    config.addinivalue_line("markers", "not_on_standin(reason): needs something that the stand-in GPU cannot do")


def pytest_collection_modifyitems(config, items):
    if TEST_DEVICE == "standin":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("not_on_standin")])
        items[:] = [item for item in items if not item.get_closest_marker("not_on_standin")]
