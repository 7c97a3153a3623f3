"""linear_cross_entropy: torch's matrix products around the row kernels, a chunk of rows at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsbackend_kernels.losses.rows import Options, row_gradients, row_losses
from dsbackend_kernels.operators import define, first_order
from dsbackend_kernels.reductions import accumulate

# Every chunk reads the weight twice and updates all of its gradient, so a chunk must be large enough to hide that.
_CPU_CHUNK_LOGITS = 2**25
_DEVICE_CHUNK_LOGITS = 2**28
_MIN_CHUNK_ROWS = 256
_PRODUCT_PIECE = 2**21
_DEVICE_PRODUCT_PIECE = 2**26  # On a GPU each piece costs two launches.
_TORCH_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def chunk_rows(weight: Tensor) -> int:
    budget = _CPU_CHUNK_LOGITS if weight.is_cpu else _DEVICE_CHUNK_LOGITS
    return max(budget // weight.shape[0] // _MIN_CHUNK_ROWS, 1) * _MIN_CHUNK_ROWS


class LinearLossSum(torch.autograd.Function):
    """`scale` times the sum of the losses. Forward computes the gradients too, which saves one product in four."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, scale: Tensor, options: Options
    ) -> Tensor:
        weights = scale.expand(labels.shape).contiguous()
        losses, grads = _run(hidden, weight, bias, labels, options, weights, ctx.needs_input_grad[:3])
        ctx.save_for_backward(*grads)
        ctx.dtype = hidden.dtype
        return losses.sum() * scale

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_loss: Tensor) -> Any:
        grads = [None if grad is None else _scaled(grad, grad_loss, ctx.dtype) for grad in ctx.saved_tensors]
        return *grads, None, None, None


class LinearLosses(torch.autograd.Function):
    """Each row's loss. Backward computes the logits again.

    fp16 needs this too: its gradients stay in range only with the loss scale, which forward does not know.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: Options
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.options = options
        return _run(hidden, weight, bias, labels, options, None, (False, False, False))[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_losses: Tensor) -> Any:
        hidden, weight, bias, labels = ctx.saved_tensors
        _, grads = _run(hidden, weight, bias, labels, ctx.options, grad_losses.contiguous(), ctx.needs_input_grad[:3])
        return *(None if grad is None else grad.to(hidden.dtype) for grad in grads), None, None


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: Options,
    row_weights: Tensor | None,
    needed: Sequence[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """The losses, and the `needed` gradients of their weighted sum by hidden, weight and bias."""
    # Summed in 16 bits, the weight's gradient would lose accuracy with every chunk.
    sum_dtype = torch.float32 if hidden.shape[0] > chunk_rows(weight) else weight.dtype
    losses = hidden.new_empty(labels.shape, dtype=torch.float32)
    grads = [
        hidden.new_empty(hidden.shape) if needed[0] else None,
        hidden.new_empty(weight.shape, dtype=sum_dtype) if needed[1] else None,
        hidden.new_empty(weight.shape[0], dtype=torch.float32) if needed[2] else None,
    ]
    # In eager mode the products stay visible to a FLOP counter.
    run_chunks = _chunks_operator if torch.compiler.is_compiling() else _run_chunks
    run_chunks(hidden, weight, bias, labels, *options, row_weights, losses, *grads)
    return losses, grads


def _run_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor,
    ignore_index: int, smoothing: float, softcap: float, row_weights: Tensor | None,
    losses: Tensor, grad_hidden: Tensor | None, grad_weight: Tensor | None, grad_bias: Tensor | None,
) -> None:  # fmt: skip
    options, size = Options(ignore_index, smoothing, softcap), chunk_rows(weight)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    if grad_weight is not None and not len(hidden):
        grad_weight.zero_()
    if grad_bias is not None:
        grad_bias.zero_()
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = buffer[: len(hidden) - start]
        if bias is None:
            torch.mm(hidden[rows], weight.T, out=logits)
        else:
            torch.addmm(bias, hidden[rows], weight.T, out=logits)
        losses[rows], stats = row_losses(logits, labels[rows], options)
        if row_weights is None:
            continue
        grad_logits = logits
        row_gradients(logits, labels[rows], options, stats, row_weights[rows], out=grad_logits)
        if grad_hidden is not None:
            torch.mm(grad_logits, weight, out=grad_hidden[rows])
        if grad_weight is not None:
            _add_product(grad_weight, grad_logits.T, hidden[rows], is_first=start == 0)
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """The first overwrites `total`, whatever it holds."""
    beta = 0 if is_first else 1
    if total.dtype is left.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    elif _has_mixed_addmm(total.device):
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)
    else:
        step = max((_PRODUCT_PIECE if total.is_cpu else _DEVICE_PRODUCT_PIECE) // total.shape[1], 1)
        for start in range(0, len(total), step):
            piece = total[start : start + step]
            accumulate(piece, [torch.mm(left[start : start + step], right)], add=not is_first)


def _has_mixed_addmm(device: torch.device) -> bool:
    """Whether `addmm` adds a product of 16-bit matrices to an fp32 one. Before 2.10, torch refuses that."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return _TORCH_RELEASE >= (2, 10) and torch.cuda.get_device_capability(device) >= (8, 0)


def _scale_into(source: Tensor, factor: Tensor, out: Tensor) -> None:
    if out.is_cpu:
        accumulate(out, [source], scale=factor.item())
    else:
        torch.mul(source, factor.view(1), out=out)  # A 0-dim factor would be rounded to the source's dtype.


def _scaled(source: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(source, dtype=dtype)
    _scale_operator(source, factor, out)
    return out


_chunks_operator = define(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, int ignore_index, "
    "float smoothing, float softcap, Tensor? row_weights, Tensor(a!) losses, Tensor(b!)? grad_hidden, "
    "Tensor(c!)? grad_weight, Tensor(d!)? grad_bias)",
    _run_chunks,
)
_scale_operator = define("scale_into(Tensor source, Tensor factor, Tensor(a!) out)", _scale_into)
