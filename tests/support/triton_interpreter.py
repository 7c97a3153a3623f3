"""A pytest plugin that turns on Triton's interpreter when there is no GPU to test on.

It is named in pyproject.toml because it must run before anything imports Triton, and torch does so by itself.
"""

import os

from tests.support.ranks import DEVICE

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
