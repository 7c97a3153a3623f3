"""The norms of the gradients: each parameter's, for user code, and the global one, for the step."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from dsbackend.device.current import is_accelerator
from dsbackend.device.targets import Tier
from dsbackend.distributed import control
from dsbackend.distributed.deferred import DeferredWork
from dsbackend.distributed.group import Work
from dsbackend.distributed.mesh import Mesh
from dsbackend.zero.gradient import Gradient
from dsbackend_kernels import Segments, segment_norms


def sum_shared_gradients(gradients: Sequence[Gradient], mesh: Mesh, as_mean: bool = False) -> None:
    """Add up the gradients of weights that several model-parallel ranks hold, each with a part of the gradient.

    The mean is a part like any other: more can be added to it, and the parts summed again.
    """
    # In the order of the ties' names, which all their ranks agree on.
    for gradient in sorted((g for g in gradients if g.spec.partial_axes), key=lambda g: g.spec.tie):
        shard = gradient.read(widened=True)
        label = f"the shared gradients of {gradient.bucket.label}"
        for axis in gradient.spec.partial_axes:
            mesh[axis].all_reduce(shard, label, 1 / mesh[axis].size if as_mean else 1.0).wait()
        gradient.write(shard)


def count_parts(gradient: Gradient, mesh: Mesh) -> int:
    """How many model-parallel ranks hold a part of this gradient."""
    return prod(mesh[axis].size for axis in gradient.spec.partial_axes)


class GradientNorms:
    """A table with a row for each parameter: the sum of its gradient's squares, and its largest magnitude.

    A row covers all of the parameter's tensor-parallel shards, or the experts in its place, and counts each element
    once. Nothing here waits for the device.
    """

    def __init__(self, gradients: Sequence[Gradient], mesh: Mesh) -> None:
        self._gradients = gradients
        self._mesh = mesh
        self._segments = Segments([gradient.measured_ranges for gradient in gradients], mesh.device)
        self._by_rank: Tensor | None = None  # The rows of every rank's shards, as they were after backward.
        self._work: DeferredWork | None = None  # The all-reduce that fills it.
        self._table: Tensor | None = None  # Made from those when user code first asks.
        self._own: Tensor | None = None  # This rank's rows, as they were last measured.
        self._unknown: set[int] = set()
        self.is_edited = False

        parts = [count_parts(g, mesh) * mesh.is_first_copy(g.spec) for g in gradients for _ in g.bucket.params]
        weights = [(count**2, count) for count in parts]
        self._weights = None if set(parts) <= {1} else torch.tensor(weights, device=mesh.device)

    @property
    def is_measured(self) -> bool:
        return self._by_rank is not None

    def measure(self) -> None:
        """Every rank calls it, once the shards are complete. Its collective takes the place of the step's."""
        self.forget()
        if self._ranks_match:
            sum_shared_gradients(self._gradients, self._mesh, as_mean=True)
            self._by_rank, work = self._start_gather(self._own_rows(), slice(None))
            self._work = DeferredWork(work, self._mesh.device)
            # Within a window the table is seldom read, so a GPU goes on with the next forward meanwhile. Between CPU
            # ranks the message would be lost if a rank left without waiting.
            if not is_accelerator(self._mesh.device):
                self._wait()

    def measure_again(self, indices: list[int], own_rows: Tensor) -> None:
        """Every rank calls it, with the rows of its shards for some parameters that have been edited."""
        advice = "Every rank must make the same edits to the gradients."
        control.checked_barrier(self._mesh.world, f"an edit of the gradients of parameters {indices}", advice)
        by_rank, work = self._start_gather(own_rows, indices)
        work.wait()
        self._rows()[indices] = _combined(by_rank)
        self._unknown -= set(indices)

    def row(self, index: int) -> Tensor | None:
        return self._rows()[index] if self.is_measured and index not in self._unknown else None

    def scale(self, rows: slice, factor: Tensor | float | None) -> None:
        """These gradients have been multiplied by `factor`, or zeroed if that is None."""
        self.is_edited = True
        if self.is_measured and factor is None:
            self._rows()[rows] = 0
            self._unknown -= set(range(rows.start, rows.stop))
        elif self.is_measured and factor is not None:
            self._rows()[rows, 0] *= factor
            self._rows()[rows].mul_(factor).abs_()

    def invalidate(self, index: int) -> None:
        self.is_edited = True
        self._unknown.add(index)

    def forget(self) -> None:
        self._wait()
        self._by_rank = self._table = None
        self._unknown.clear()
        self.is_edited = False

    def global_norm(self, is_current: bool) -> Tensor:
        """The 2-norm of the model's gradient, after summing the shared parts. Every rank calls it alike.

        `is_current` says whether no rank's shards have changed since `measure`, so that no collective is needed.
        """
        if is_current and self._by_rank is not None:
            for gradient in self._gradients:
                if gradient.spec.partial_axes:  # `measure` has left the mean of the parts on each rank.
                    gradient.write(gradient.read(widened=True).mul_(count_parts(gradient, self._mesh)))
            self._wait()
            return self._by_rank[:, :, 0].sum().sqrt()
        sum_shared_gradients(self._gradients, self._mesh)
        squares = self._own_rows()[:, 0]
        if self._weights is not None:
            squares = squares.where(self._weights[:, 0] > 0, 0)
        total = squares.sum().reshape(1)
        self._mesh.world.all_reduce(total, "the gradient norm").wait()
        return total.sqrt().reshape(())

    def not_finite(self) -> set[Tensor]:
        """After `global_norm`, the parameters whose shard on this rank was not finite. It waits for the device."""
        assert self._own is not None
        params = (param for gradient in self._gradients for param in gradient.bucket.params)
        return {
            param for param, is_finite in zip(params, self._own[:, 0].isfinite().tolist(), strict=True) if not is_finite
        }

    @cached_property
    def _ranks_match(self) -> bool:
        """Whether a row means the same parameter on every rank. In a pipeline it does not."""
        if self._mesh["pp"].size > 1 or not self._mesh.is_model_parallel:
            return self._mesh["pp"].size == 1
        sizes = str([len(gradient.bucket.params) for gradient in self._gradients])
        return control.all_reduce_flags_if_same(self._mesh.world, sizes, 0, 0, "the numbers of parameters") is not None

    def _own_rows(self) -> Tensor:
        if all(gradient.target.tier is Tier.DEVICE for gradient in self._gradients):
            self._own = segment_norms([gradient.read() for gradient in self._gradients], self._segments)
        else:
            self._own = torch.cat([gradient.norms() for gradient in self._gradients])
        return self._own

    def _start_gather(self, own_rows: Tensor, indices: slice | list[int]) -> tuple[Tensor, Work]:
        """Every rank's rows. Each has its own place in the sum, because a largest magnitude cannot be summed."""
        if self._weights is not None:
            weights = self._weights[indices]
            own_rows = (own_rows * weights).where(weights > 0, 0)
        world = self._mesh.world
        by_rank = own_rows.new_zeros(world.size, *own_rows.shape)
        by_rank[world.rank] = own_rows
        return by_rank, world.all_reduce(by_rank.view(-1), "the gradient norms")

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work:
            work.wait()

    def _rows(self) -> Tensor:
        assert self._by_rank is not None
        if self._table is None:
            self._wait()
            with torch.inference_mode(False):
                self._table = _combined(self._by_rank)
        return self._table


def _combined(by_rank: Tensor) -> Tensor:
    return torch.stack([by_rank[:, :, 0].sum(0), by_rank[:, :, 1].amax(0)], dim=1)
