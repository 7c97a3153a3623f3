"""A "cuda" device and an "nccl" backend for a CPU build of torch, so that device code runs unchanged without a GPU.

Kernels are the CPU's and run at once, so values are right. `checker` keeps a vector clock for each stream and reports
what CUDA would not have promised. docs/contributing.md lists what it finds and what it cannot show.
"""

import os
from importlib.util import find_spec

import torch

from tests.support.gpu_standin import cuda_api, extension, nccl
from tests.support.gpu_standin.checks import Checker

checker = Checker()

# CUDA has one kernel for each of these, where the CPU has a loop of other operators.
_FUSED = ("aten::_foreach_", "aten::_chunk_cat", "aten::split_with_sizes_copy.out", "aten::copy_")


def activate() -> Checker:
    """Call it before the first backward pass, and before importing libraries that look for a GPU. It has no undo."""
    if checker.native is None:
        checker.native = extension.load()
        checker.native.install(checker)
        # torch remakes its thread pool after a fork, and crashes if autograd's device threads all do that at once.
        os.register_at_fork(after_in_child=_remake_thread_pool)
        _remake_thread_pool()
        os.environ["USE_HUB_KERNELS"] = "0"  # On a GPU transformers would download compiled kernels.
        _serve_operators()
        cuda_api.install(checker)
        nccl.install(checker)
        if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
            from tests.support.gpu_standin import interpreter

            interpreter.install(checker)
    return checker


def _remake_thread_pool() -> None:
    torch.set_num_threads(torch.get_num_threads())


def _serve_operators() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or has_kernel(name, "CUDA"):
            continue
        if has_kernel(name, "CPU") or (name.startswith(_FUSED) and has_kernel(name, "CompositeExplicitAutograd")):
            operator, _, overload = name.partition(".")
            aliases = [result.alias_info for result in torch._C._get_schema(operator, overload).returns]
            is_view = any(alias and not alias.is_write for alias in aliases)
            checker.native.serve(name, not is_view and operator not in ("aten::set_", "aten::is_set_to"))
