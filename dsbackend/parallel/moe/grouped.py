"""The matrix products of a run of stacked experts, each on its own rows.

None of them waits for the device: the grouped kernel reads the sizes there, and the loop has them on the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dsbackend.device.cuda import has_grouped_mm
from dsbackend.device.pages import use_huge_pages
from dsbackend.parallel.linear import Deferral, LocalProduct
from dsbackend.parallel.moe.batch import Batch

_ALIGNMENT_BYTES = 16  # Of the rows of a grouped product's operands.


class GroupedLinear:
    """One stacked weight, for one forward, in which it is used chunk by chunk.

    Autograd would give each chunk a gradient of its own and then join them, which copies most of the model in every
    backward. Here each chunk writes into one tensor, and the last to run hands that to autograd.

    Args:
        weight: Its shape is (experts, outputs, inputs), or (experts, inputs, outputs) if it `is_transposed`.
        use_grouped_mm: Whether to use the grouped kernel, where the device has one.
        product: Another transform's products for one expert, which a loop then calls.
        deferral: A pipeline's, which may put off the weight's gradient.
    """

    def __init__(
        self,
        weight: Tensor,
        is_transposed: bool,
        use_grouped_mm: bool,
        product: LocalProduct | None,
        deferral: Deferral | None = None,
    ) -> None:
        # With LoRA the weight is a sum, whose gradient autograd must pass on.
        self._defer = partial(deferral.defer, weight) if deferral and isinstance(weight, nn.Parameter) else None
        device = weight.device
        if torch.is_autocast_enabled(device.type):
            weight = weight.to(torch.get_autocast_dtype(device.type))
        is_aligned = not any(size * weight.itemsize % _ALIGNMENT_BYTES for size in weight.shape[1:])
        is_grouped = use_grouped_mm and product is None and is_aligned and has_grouped_mm(device, weight.dtype)
        self._weight = weight
        # The graph keeps this alone. It must not keep the weight, which recomputation would free.
        self._products = _Products(weight.shape, is_transposed, is_grouped, product)

    def __call__(self, rows: Tensor, batch: Batch, first: int) -> Tensor:
        """Multiply the rows of `batch`, whose experts start at `first` in the weight."""
        self._products.num_uses += 1
        return _GroupedLinear.apply(
            rows.to(self._weight.dtype).contiguous(), self._weight, self._products, self._defer, batch, first
        )


class _Products:
    def __init__(self, shape: torch.Size, is_transposed: bool, is_grouped: bool, product: LocalProduct | None) -> None:
        self.num_uses = 0
        self._shape = shape
        self._is_transposed = is_transposed
        self._is_grouped = is_grouped
        self._product = product
        self._grad: Tensor | None = None
        self._done: list[int] = []  # The first expert of each use whose backward has run.

    def output(self, rows: Tensor, weight: Tensor, batch: Batch, first: int) -> Tensor:
        matrices = self._matrices(weight, batch, first)
        if self._product:
            return torch.cat(
                [self._product(*each, None) for each in zip(rows.split(batch.sizes), matrices, strict=True)]
            )
        return self._multiply(rows, matrices.mT, batch)

    def grad_input(self, grad: Tensor, weight: Tensor, batch: Batch, first: int) -> Tensor:
        matrices = self._matrices(weight, batch, first)
        if self._product:
            pairs = zip(grad.split(batch.sizes), matrices, strict=True)
            return torch.cat([self._product.grad_input(*each) for each in pairs])
        return self._multiply(grad, matrices, batch)

    def grad_weight(self, batch: Batch, first: int, grad: Tensor, rows: Tensor) -> Tensor | None:
        """The whole weight's gradient after the last use's backward, and None before."""
        if self._grad is None:
            self._grad = use_huge_pages(rows.new_empty(self._shape.numel())).view(self._shape)
        own = self._grad[first : first + len(batch.sizes)]
        if first in self._done:  # These experts have had another wave of tokens.
            own += self._fill(torch.empty_like(own), grad, rows, batch)
        else:
            self._fill(own, grad, rows, batch)
        self._done.append(first)
        if len(self._done) < self.num_uses:
            return None
        full = self._grad
        self._grad = None
        self._done = []
        return full

    def _matrices(self, weight: Tensor, batch: Batch, first: int) -> Tensor:
        """The chunk's, as (experts, outputs, inputs)."""
        own = weight[first : first + len(batch.sizes)]
        return own.mT if self._is_transposed else own

    def _multiply(self, rows: Tensor, matrices: Tensor, batch: Batch) -> Tensor:
        if self._is_grouped and len(rows):
            return F.grouped_mm(rows, matrices, offs=batch.offsets)
        output = rows.new_empty(len(rows), matrices.shape[2])
        for part, matrix, out in zip(rows.split(batch.sizes), matrices, output.split(batch.sizes), strict=True):
            torch.mm(part, matrix, out=out)
        return output

    def _fill(self, target: Tensor, grad: Tensor, rows: Tensor, batch: Batch) -> Tensor:
        left, right = (rows, grad) if self._is_transposed else (grad, rows)
        # On a CPU the grouped product is itself a loop, and one that cannot write in place.
        if self._is_grouped and len(rows) and not rows.is_cpu:
            return target.copy_(F.grouped_mm(left.T, right, offs=batch.offsets))
        for out, first, second in zip(target, left.split(batch.sizes), right.split(batch.sizes), strict=True):
            if self._product is None:
                torch.mm(first.T, second, out=out)
            elif self._is_transposed:
                out.copy_(self._product.grad_weight(second, first).T)
            else:
                out.copy_(self._product.grad_weight(first, second))
        return target


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        products: _Products,
        defer: Callable[..., bool] | None,
        batch: Batch,
        first: int,
    ) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.products = products
        ctx.defer = defer
        ctx.chunk = (batch, first)
        return products.output(rows, weight, batch, first)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, *_ = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_rows = ctx.products.grad_input(grad, weight, *ctx.chunk) if needs_rows else None
        gradient = partial(ctx.products.grad_weight, *ctx.chunk)
        is_due = needs_weight and not (ctx.defer and ctx.defer(grad, rows, gradient))
        return grad_rows, gradient(grad, rows) if is_due else None, None, None, None, None
