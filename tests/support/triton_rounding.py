"""Triton's interpreter truncates to bf16, where compiled code rounds to nearest, and misreads its denormals."""

import torch


def rounding_like_a_gpu(convert):
    """A replacement for `convert`, which is the interpreter's `_convert_float`."""

    def convert_exactly(values, source, target, rounding):
        if source.is_fp32() and target.is_bf16():
            return torch.tensor(values, device="cpu").bfloat16().view(torch.uint16).numpy()
        if source.is_bf16() and target.is_fp32():
            return torch.tensor(values, device="cpu").view(torch.bfloat16).float().numpy()
        return convert(values, source, target, rounding)

    return convert_exactly
