"""Naming the fp32 tensors of a 16-bit model when an operator refuses their mix. torch's message names none."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dsbackend._torch_private import tree_leaves
from dsbackend.errors import DsbackendError, UsageError

_ABOUT_DTYPES = re.compile(r".*mixed dtype|(?=.*(half|float16))(?=.*float(?!16))", re.IGNORECASE | re.DOTALL)
_MAX_NAMES = 8


def raise_if_dtypes_clash(error: RuntimeError, model: nn.Module, inputs: object) -> None:
    """Return if `error`, which the model's forward raised, has another cause or the model has no such tensors."""
    if isinstance(error, DsbackendError) or not _ABOUT_DTYPES.match(str(error)):
        return
    if not any(param.dtype in (torch.float16, torch.bfloat16) for param in model.parameters()):
        return
    causes = []
    if any(isinstance(leaf, Tensor) and leaf.dtype == torch.float32 for leaf in tree_leaves(inputs)):
        causes.append("An input is float32: cast it to the weights' dtype.")
    if buffers := _fp32_names(model.named_buffers()):
        causes.append(
            f"These buffers keep float32, and so does what is computed from them: {buffers}. Cast the one at fault in "
            'the model, or all of them with "data_types": {"buffer_dtype": ...} in the config.'
        )
    if params := _fp32_names(model.named_parameters()):
        causes.append(
            f"These parameters stay in float32, so the model must cast their inputs and outputs: {params}. "
            '"data_types": {"keep_in_fp32_modules": [...]} chooses such modules.'
        )
    if buffers or params:
        raise UsageError(f"{error}\nThe model has 16-bit weights. {' '.join(causes)}") from error


def _fp32_names(named: Iterable[tuple[str, Tensor]]) -> str:
    """One name stands for the same tensor of all layers."""
    first_of_kind: dict[str, str] = {}
    for name, tensor in named:
        if tensor.dtype == torch.float32:
            first_of_kind.setdefault(re.sub(r"\d+", "", name), name)
    names = list(first_of_kind.values())
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
