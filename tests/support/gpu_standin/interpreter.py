"""Triton's interpreter on device tensors in place, with each load and store checked."""

from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from tests.support.gpu_standin.checks import DEVICES, TAG, Checker, Use
from tests.support.triton_rounding import rounding_like_a_gpu


def install(checker: Checker) -> None:
    memory = interpreter._interpreter
    patch_language, patched_modules = interpreter._patch_lang, set()

    def patch_once_a_launch(function):  # The interpreter does it for each inner call, which takes half of its time.
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def on_host(addresses, mask, itemsize, written):
        used, stream = addresses[np.broadcast_to(mask, addresses.shape).astype(bool)], checker.native.current()
        if used.size and (start := int(used.min())) & TAG:
            base = max(base for base in list(checker.blocks) if base <= start)
            checker.launch(
                stream, "a Triton kernel", [Use(base, start, int(used.max()) + itemsize, written, stream % DEVICES)]
            )
        return addresses & ~np.uint64(TAG)

    def start(_executor, args, named):
        if any(isinstance(arg, torch.Tensor) and not arg.is_cuda for arg in (*args, *named.values())):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        checker.counts["launches"] += 1
        patched_modules.clear()
        return args, named

    accessors = {
        "load": lambda at, mask, other, dtype: memory.load(
            on_host(at, mask, np.dtype(dtype).itemsize, False), mask, other, dtype
        ),
        "store": lambda at, values, mask: memory.store(on_host(at, mask, values.itemsize, True), values, mask),
    }
    interpreter._interpreter = SimpleNamespace(**vars(memory) | accessors)
    interpreter._patch_lang = patch_once_a_launch
    interpreter._convert_float = rounding_like_a_gpu(interpreter._convert_float)
    interpreter.GridExecutor._init_args_hst, interpreter.GridExecutor._restore_args_dev = start, lambda *_: None
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: SimpleNamespace(backend="cuda", arch=80))
    )
