"""Compares what `launch` hands to the driver with what Triton's own launch does. Run it with the interpreter off."""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl

from dsbackend_kernels import launching
from tests.kernels.compile_for_gpu import AbsentGpu

launches = []


class RecordingGpu(AbsentGpu):
    utils = SimpleNamespace(
        load_binary=lambda *_: (object(), object(), 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 2**17},
    )

    def get_current_stream(self, device):
        return 7

    def launcher_cls(self, source, metadata):
        def record(*args):  # The seventh describes the launch to hooks.
            launches.append([arg.data_ptr() if torch.is_tensor(arg) else arg for arg in args[:6] + args[7:]])

        return record


@triton.jit
def fill(out, unused, count, value, ADD: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), value + ADD, mask=tl.arange(0, BLOCK) < count)


if __name__ == "__main__":
    triton.runtime.driver.set_active(RecordingGpu(90))
    floats = torch.zeros(64)
    calls = [(floats, None, count, 0.5) for count in (16, 32, 1, 3, 5, 2**31, 2**31 + 1)]
    calls += [(floats[1:], None, 16, 0.5), (floats.half(), None, 16, 0.5), (floats, floats, 16, 0.5)]
    calls += [(floats, None, 16, value) for value in (1.0, 1, True)]
    cases = [(args, {"BLOCK": 32, "ADD": 2}) for args in calls] + [(calls[0], {"ADD": 3, "BLOCK": 32, "num_warps": 1})]
    for is_repeat, (args, options) in itertools.product((False, True), cases):
        fill[3, 2](*args, **options)
        with mock.patch("torch.cuda.current_device", lambda: -1), mock.patch.object(fill, "run", wraps=fill.run) as run:
            launching.launch(fill, (3, 2), *args, **options)
        assert launches[-1] == launches[-2], (args, launches[-2:])
        assert not (is_repeat and run.called)
    print(len(launches))
