"""A pytest plugin that turns on Triton's interpreter when there is no real GPU to test on.

It is named in pyproject.toml because it must run before anything imports Triton, and torch does so by itself.
"""

import os

from tests.support.ranks import TEST_DEVICE

if TEST_DEVICE != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"
