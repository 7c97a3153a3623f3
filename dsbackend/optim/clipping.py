"""The global gradient norm, and the factor that unscales and clips the gradients or, after an overflow, skips them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsbackend.distributed.mesh import Mesh
from dsbackend.zero.gradient import Gradient
from dsbackend_kernels import sum_of_squares


def sum_shared_gradients(gradients: Sequence[Gradient], mesh: Mesh) -> None:
    """Add up the gradients of weights that several model-parallel ranks hold, each with a part of the gradient."""
    # In the order of the ties' names, which all their ranks agree on.
    for gradient in sorted((g for g in gradients if g.spec.partial_axes), key=lambda g: g.spec.tie):
        shard = gradient.read(widened=True)
        for axis in gradient.spec.partial_axes:
            mesh[axis].all_reduce(shard, f"the shared gradients of {gradient.bucket.label}").wait()
        gradient.write(shard)


def global_norm(gradients: Sequence[Gradient], mesh: Mesh) -> Tensor:
    """The L2 norm of the whole model's gradient, in which each element counts once. One reduction, no host wait."""
    squares = sum_of_squares(part for gradient in gradients if (part := _own_part(gradient, mesh)) is not None)
    squares = squares.to(mesh.device).reshape(1)
    mesh.world.all_reduce(squares, "the gradient norm").wait()
    return squares.sqrt().reshape(())


def gradient_factor(norm: Tensor, unscale: float, limit: float) -> Tensor:
    """What to multiply the gradients by, given their unscaled norm. NaN if that is not finite."""
    clipping = (limit / (norm + 1e-6)).clamp_(max=1.0) if limit else torch.ones_like(norm)
    return torch.where(norm.isfinite(), clipping * unscale, torch.nan)


def _own_part(gradient: Gradient, mesh: Mesh) -> Tensor | None:
    sharding = gradient.bucket.sharding
    if not mesh.is_first_copy(gradient.spec):
        return None
    values = gradient.for_norm()
    if sharding.splits_state or sharding.replicas is None:
        return values
    # At stage 0 all replicas hold the same gradient, so they share the work.
    return values.reshape(-1).tensor_split(sharding.replicas.size)[sharding.replicas.rank]
