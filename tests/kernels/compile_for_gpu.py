"""Compiles every Triton kernel down to machine code for a GPU that is not there. Run it with the interpreter off.

    python -m tests.kernels.compile_for_gpu [--all]

It calls the public functions on CPU tensors and compiles what they would launch. Prints "kernel architecture" lines.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import dsbackend_kernels as kernels
from dsbackend_kernels import backends, float8, launching
from dsbackend_kernels.optimizers.moments import QuantizedMoment
from tests.kernels.cases import CASES

ARCHITECTURES = (80, 90)
# Between them, every kernel. The other cases are more variants of the same.
QUICK_CASES = ["layer_norm", "swiglu", "rotary", "scaled_masked_softmax", "cross_entropy-smoothed"]


class AbsentGpu:
    """As much of a driver as compiling needs. Triton caches by device, so each architecture is one."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0


def compile_instead(kernel, grid, *args, **options):
    for architecture in ARCHITECTURES:
        triton.runtime.driver.set_active(AbsentGpu(architecture))
        if kernel.warmup(*args, grid=grid, **options).asm["cubin"]:
            print(kernel.__name__, architecture)


def call_everything(dtype, width, names):
    for name in names:
        CASES[name].run(CASES[name].kernel, CASES[name].inputs(4, width, dtype, "cpu"), dtype)
    x, bias = (torch.ones(shape, dtype=dtype, requires_grad=True) for shape in [(4, width), (width,)])
    kernels.bias_dropout_add(x, bias, x, 0.1).sum().backward()

    param, grad, state = torch.ones(width), torch.ones(width, dtype=dtype), torch.ones(width, dtype=dtype)
    common = {"lr": 0.1, "weight_decay": 0, "grad_scale": torch.ones(()), "out": grad}
    betas = {"beta1": 0.9, "beta2": 0.99, **common}
    kernels.adam_step(param, grad, state, state, eps=1e-8, step=1, **betas)
    memory = torch.zeros(17 * width, dtype=torch.uint8)
    moments = [QuantizedMoment.of(memory, is_signed) for is_signed in (True, False)]
    kernels.adam_step(param.repeat(16), grad.repeat(16), *moments, eps=1e-8, step=1, **betas | {"out": None})
    kernels.lamb_step(param, grad, state, state, eps=1e-8, step=1, **betas)
    kernels.lion_step(param, grad, state, **betas)
    kernels.adagrad_step(param, grad, state, eps=1e-8, lr=0.1, weight_decay=0)
    kernels.sgd_step(param, grad, state, momentum=0.9, dampening=0, nesterov=True, step=2, **common)
    kernels.sum_of_squares([grad, state])
    kernels.segment_norms([grad], kernels.Segments([[slice(0, width)]], grad.device))
    kernels.accumulate(param, [grad, state], add=True)
    block = torch.ones(128, dtype=dtype)
    kernels.dequantize(block, kernels.quantize(block, 5), 5, exact=(0, block))
    float8.cast_float8(block.view(8, 16), torch.float8_e5m2, True, True)  # sm_80 has no e4m3.
    float8.unpack_float8(block, float8.pack_float8(block))


if __name__ == "__main__":
    launching.launch = compile_instead  # Before the gpu modules import it.
    backends._choose = lambda device_type, forced: "triton"
    call_everything(torch.bfloat16, 512, CASES if "--all" in sys.argv else QUICK_CASES)
    if "--all" in sys.argv:
        # Triton compiles anew for a size that is not a multiple of 16, and for a size of 1.
        call_everything(torch.float16, 4099, CASES)
        call_everything(torch.float32, 1, CASES)
