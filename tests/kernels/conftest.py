"""Fixtures that run a test once per backend, and give it the device that its tensors belong on."""

import numpy as np
import pytest
import torch

from dsbackend_kernels import native, use_backend
from tests.support.ranks import DEVICE
from tests.support.triton_rounding import rounding_like_a_gpu

BACKENDS = ["reference", *native.load(), pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    if request.param == "triton" and DEVICE == "cpu":
        from triton.runtime import interpreter

        monkeypatch.setattr(interpreter, "_convert_float", rounding_like_a_gpu(interpreter._convert_float))
    # The interpreter computes masked-off lanes in numpy, which would warn about them.
    with use_backend(request.param), np.errstate(all="ignore"):
        yield DEVICE if request.param == "triton" else "cpu"


@pytest.fixture
def threads():
    """Call it to set torch's thread count for the rest of the test."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
