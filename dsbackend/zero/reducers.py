"""How a bucket's gradients are summed over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from dsbackend.config.zero import ZeroOptimization
from dsbackend.distributed.group import Group, Work
from dsbackend.zero.bucket import Bucket


@dataclass
class PendingReduction:
    """A reduction in flight. It owns both buffers until `wait` has returned."""

    work: Work
    unsharded_grad: Tensor
    sharded_grad: Tensor  # For an all-reduce, the same tensor.
    post_reduce: Callable[[], None] | None = None  # What fills `sharded_grad`, if the collective does not.
    next_group: Group | None = None  # With hpZ: the group across nodes, still to be reduced over.

    def wait(self) -> Tensor:
        self.work.wait()
        if self.post_reduce:
            self.post_reduce()
        return self.sharded_grad


class GradientReducer:
    """One reduce-scatter, or one all-reduce where the ranks do not shard the result.

    Another reducer is a subclass in a file of its own, listed in `registry.GRADIENT_REDUCERS`.
    """

    def accepts(self, bucket: Bucket, config: ZeroOptimization) -> bool:
        return True

    def start(self, bucket: Bucket, unsharded: Tensor, sharded: Tensor, group: Group, scale: float) -> PendingReduction:
        """Start setting `sharded` to this rank's part of `scale` times the sum of the ranks' `unsharded`."""
        label = f"the gradients of {bucket.label}"
        tag = bucket.tag + 1
        if sharded is unsharded:
            return PendingReduction(group.all_reduce(unsharded, label, scale, tag), unsharded, sharded)
        return PendingReduction(group.reduce_scatter(sharded, unsharded, label, scale, tag), unsharded, sharded)
