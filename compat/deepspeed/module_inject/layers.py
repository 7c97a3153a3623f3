"""`deepspeed.module_inject.layers`, as far as training uses it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from dsbackend.errors import UnsupportedError
from dsbackend.parallel import gathered_slices


def set_autotp_mode(training: bool = False) -> None:
    """Training is the only mode."""
    if not training:
        raise UnsupportedError("dsbackend's tensor parallelism has no inference mode. Pass training=True.")


def GatherReplacedLayerParams(
    params: Tensor | Iterable[Tensor], module: nn.Module, enabled: bool = True
) -> AbstractContextManager[None]:
    return gathered_slices(params) if enabled else nullcontext()
