"""`GatheredParameters`: sharded parameters made whole for a while."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.errors import UsageError
from dsbackend.zero.bucket import Bucket, sharded_slot_of, stage3_slot_of
from dsbackend.zero.regroup import cast_sharded


class GatheredParameters:
    """Within this context the parameters are ordinary, whole tensors. Every rank enters it with the same ones.

    With `modifier_rank`, that rank's values are kept on exit; without it, edits are dropped. Parameters that are not
    sharded are left alone. Contexts nest. `fwd_module` needs no action: a weight that is used outside its module is
    gathered for backward in any case.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = () if params is None or not enabled else [params] if isinstance(params, Tensor) else params
        # Sorted, because a list made from a set has another order on each rank.
        self._params: list[Any] = sorted(set(filter(stage3_slot_of, given)), key=lambda param: param.ds_id)
        self._modifier_rank = modifier_rank

    @torch.inference_mode(False)
    @torch.no_grad()
    def __enter__(self) -> None:
        for param in self._params:
            bucket = param._ds_slot.bucket
            if (
                bucket.is_sharded
                and param.dtype != bucket.dtype
                and not bucket.gather_counts
                and bucket.runtime() is None
            ):
                cast_sharded(param, param.dtype)  # The program has cast the model since `Init`.
        for bucket, positions in self._by_bucket().items():
            self._check_modifier(bucket)
            bucket.gather_own_copies(positions)

    @torch.no_grad()
    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        try:
            if self._modifier_rank is not None and error_type is None:
                for param in self._params:
                    param._ds_slot.bucket.keep_edit(param._ds_slot.position, self._modifier_rank)
        finally:
            for bucket, positions in self._by_bucket().items():
                bucket.drop_own_copies(positions)

    def _by_bucket(self) -> dict[Bucket, list[int]]:
        positions = defaultdict(list)
        for param in self._params:
            positions[param._ds_slot.bucket].append(param._ds_slot.position)
        return positions

    def _check_modifier(self, bucket: Bucket) -> None:
        if self._modifier_rank not in (None, *range(bucket.sharding.num_shards)):
            raise UsageError(
                f"modifier_rank is {self._modifier_rank}, but the parameters are sharded over ranks 0 to "
                f"{bucket.sharding.num_shards - 1}."
            )


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Gather the whole model once, so that generating needs no other rank."""
    with GatheredParameters(model.parameters()):
        yield model


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Have `parameter` gathered whenever `module` runs.

    A parameter that is read from its owner, as in `self.other.weight`, is gathered without this.
    """
    if not isinstance(parameter, nn.Parameter):
        raise UsageError(f"An external parameter must be a torch.nn.Parameter, not a {type(parameter).__name__}.")
    externals = vars(module).setdefault("_ds_externals", {})
    if not externals:
        module.register_forward_pre_hook(_gather_externals)
    externals[parameter] = None


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    if vars(module).get("_ds_externals", {}).pop(parameter, True):
        raise UsageError(f"That parameter is not registered with this {type(module).__name__}.")


def _gather_externals(module: nn.Module, _args: Any) -> None:
    for param in vars(module)["_ds_externals"]:
        if slot := sharded_slot_of(param):
            slot.bucket.hold_in_pass()
