"""Fixtures that run a test once per backend, and give it the device that its tensors belong on."""

import numpy as np
import pytest
import torch

from dsbackend_kernels import native, use_backend
from tests.support.ranks import DEVICE

BACKENDS = ["reference", *native.load(), pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    if request.param == "triton" and DEVICE == "cpu":
        _convert_bfloat16_like_a_gpu(monkeypatch)
    # The interpreter computes masked-off lanes in numpy, which would warn about them.
    with use_backend(request.param), np.errstate(all="ignore"):
        yield DEVICE if request.param == "triton" else "cpu"


@pytest.fixture
def threads():
    """Call it to set torch's thread count for the rest of the test."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


def _convert_bfloat16_like_a_gpu(monkeypatch):
    """Triton's interpreter truncates to bf16, where compiled code rounds to nearest, and misreads its denormals."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def convert_exactly(values, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return torch.tensor(values).view(torch.bfloat16).float().numpy()
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert_exactly)
