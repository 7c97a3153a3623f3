"""dsbackend's kernels. Each has a torch reference, Triton for a GPU and, where it pays, C++ for the CPU.

A folder holds one family: `__init__.py` checks the arguments and picks a backend, `reference.py` is the definition and
the fallback, `cpu.h` is the C++ and `gpu.py` the Triton. A kernel has the same name in all of them.
"""

from dsbackend_kernels.backends import describe, use_backend
from dsbackend_kernels.optimizers import adagrad_step, adam_step, lamb_step, lion_step, sgd_step
from dsbackend_kernels.reductions import accumulate, sum_of_squares

__all__ = [
    "accumulate",
    "adagrad_step",
    "adam_step",
    "describe",
    "lamb_step",
    "lion_step",
    "sgd_step",
    "sum_of_squares",
    "use_backend",
]
