"""`deepspeed.module_inject.layers`, as far as training uses it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from dsbackend.errors import UnsupportedError
from dsbackend.parallel import gathered_slices


def set_autotp_mode(training: bool = False) -> None:
    """Check that tensor parallelism is wanted for training, which is its only mode.

    Args:
        training: Must be True.
    """
    if not training:
        raise UnsupportedError("dsbackend's tensor parallelism has no inference mode. Pass training=True.")


def GatherReplacedLayerParams(
    params: Tensor | Iterable[Tensor], module: nn.Module, enabled: bool = True
) -> AbstractContextManager[None]:
    """Give tensor-parallel parameters their full values for the length of a block.

    Args:
        params: One parameter or several. Every tensor-parallel rank passes the same ones.
        module: Unused, because each parameter knows how it is sharded.
        enabled: If False, nothing is gathered.

    Returns:
        A context manager.
    """
    return gathered_slices(params) if enabled else nullcontext()
