import pytest
from hypothesis import settings

from tests.support.ranks import close_shared_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_ranks():
    yield
    close_shared_ranks()
