"""dsbackend's kernels. Each has a torch reference, Triton for a GPU and, where it pays, C++ for the CPU.

A folder holds one family: `__init__.py` checks the arguments and picks a backend, `reference.py` is the definition and
the fallback, `cpu.h` is the C++ and `gpu.py` the Triton. A kernel has the same name in all of them.
"""

from dsbackend_kernels.activations import bias_gelu, geglu, swiglu
from dsbackend_kernels.backends import backend_name, describe, use_backend
from dsbackend_kernels.dropout import bias_dropout_add
from dsbackend_kernels.losses import cross_entropy, linear_cross_entropy
from dsbackend_kernels.norms import layer_norm, rms_norm
from dsbackend_kernels.optimizers import adagrad_step, adam_step, lamb_step, lion_step, sgd_step
from dsbackend_kernels.quantization import dequantize, quantize
from dsbackend_kernels.reductions import Segments, accumulate, segment_norms, sum_of_squares
from dsbackend_kernels.rope import rotary
from dsbackend_kernels.softmax import scaled_causal_softmax, scaled_masked_softmax

__all__ = [
    "Segments",
    "accumulate",
    "adagrad_step",
    "adam_step",
    "backend_name",
    "bias_dropout_add",
    "bias_gelu",
    "cross_entropy",
    "dequantize",
    "describe",
    "geglu",
    "lamb_step",
    "layer_norm",
    "linear_cross_entropy",
    "lion_step",
    "quantize",
    "rms_norm",
    "rotary",
    "scaled_causal_softmax",
    "scaled_masked_softmax",
    "segment_norms",
    "sgd_step",
    "sum_of_squares",
    "swiglu",
    "use_backend",
]
