"""`GatheredParameters`: partitioned parameters made full for a while."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.distributed import control
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.log import logger
from dsbackend.zero.bucket import Bucket, Slot, sharded_slot_of, slot_of, stage3_slot_of
from dsbackend.zero.checksum import checksum
from dsbackend.zero.memory_layouts import TIE_ADVICE, sharing_a_start
from dsbackend.zero.own_copies import broadcast_edit, drop_own_copies, gather_own_copies
from dsbackend.zero.packed import parts_of
from dsbackend.zero.regroup import cast_sharded


class _WriteWatch:
    """Notices writes to gathered copies when no `modifier_rank` says whose values count.

    A write that all ranks make is kept, as it would be without ZeRO. One that only some make is dropped, as DeepSpeed
    drops it: scripts rely on that when rank 0 merges an adapter just to save the result.
    """

    def __init__(self) -> None:
        # The checksums stay on the device until the context ends, so that the host waits for it only once.
        self._checksums: dict[Slot, Tensor] = {}
        self._in_pass: list[Slot] = []  # Within a pass the ranks may enter different contexts, so they cannot compare.

    def add(self, slot: Slot) -> None:
        if slot.bucket.is_in_pass:
            self._in_pass.append(slot)
        else:
            self._checksums[slot] = checksum(slot.bucket.params[slot.position])

    def keep_common_writes(self) -> None:
        for bucket, position in filter(_is_unconverted, self._in_pass):
            if bucket.is_unsharded:
                bucket.views[position].copy_(bucket.params[position])  # It is then a write within the pass.
        for bucket, changed in self._changes().items():
            label = f"the end of GatheredParameters for {bucket.label}"
            if control.all_reduce_flags_if_same(bucket.weight_group, str(changed), 0, 0, label) is not None:
                for position in changed:
                    bucket.write(position, bucket.params[position].detach())
            elif changed:
                logger.warning(
                    "A write to %s is dropped: the ranks differ, and no modifier_rank is given.", bucket.label
                )

    def _changes(self) -> dict[Bucket, dict[int, list[int]]]:
        """For every watched bucket, the new checksums of the copies that have changed, by position."""
        changes: dict[Bucket, dict[int, list[int]]] = {slot.bucket: {} for slot in self._checksums}
        slots = list(filter(_is_unconverted, self._checksums))
        sums = [each for slot in slots for each in (self._checksums[slot], checksum(slot.bucket.params[slot.position]))]
        numbers = iter(torch.cat(sums).tolist() if sums else ())
        for slot in slots:
            before, after = (list(islice(numbers, len(self._checksums[slot]))) for _ in range(2))
            if before != after:
                changes[slot.bucket][slot.position] = after
        return changes


def _is_unconverted(slot: Slot) -> bool:
    """Whether the copy still fits its bucket. `cpu()` or `half()` before a save is not a write."""
    bucket, position = slot
    param = bucket.params[position]
    expected = (bucket.layout.shapes[position], bucket.dtype, bucket.flat.device)
    return (param.shape, param.dtype, param.device) == expected


class GatheredParameters:
    """Make partitioned parameters ordinary, full tensors within a context. Every rank enters it with the same ones.

    A write that every rank makes is kept. Contexts nest, and parameters that are not partitioned are left alone.

    Args:
        params: A parameter, or several.
        modifier_rank: The rank whose values all ranks take on exit, when only that rank writes.
        fwd_module: Not needed, because a weight that is used outside its module is gathered for backward anyway.
        enabled: If False, the context does nothing.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = () if params is None or not enabled else [params] if isinstance(params, Tensor) else params
        given = list(given)
        self._unsharded = [slot.bucket for slot in map(slot_of, given) if slot and not slot.bucket.is_sharded]
        # Sorted, because a list made from a set has another order on each rank.
        parts = {part for param in filter(stage3_slot_of, given) for part in parts_of(param)}
        self._params: list[Any] = sorted(filter(stage3_slot_of, parts), key=attrgetter("ds_id"))
        self._modifier_rank = modifier_rank
        self._watch = _WriteWatch()

    @torch.inference_mode(False)
    @torch.no_grad()
    def __enter__(self) -> None:
        for bucket in self._unsharded:
            bucket.wait_for_weights()  # One rank may then use them alone. See Note [Overlapped parameter gathers].
        for param in self._params:
            bucket = param._ds_slot.bucket
            if (
                bucket.is_sharded
                and param.dtype != bucket.dtype
                and not bucket.gather_counts
                and bucket.runtime() is None
            ):
                cast_sharded(param, param.dtype)  # User code has cast the model since `Init`.
        for bucket, positions in self._by_bucket().items():
            self._check_modifier(bucket)
            fresh = [position for position in positions if position not in bucket.gather_counts]
            gather_own_copies(bucket, positions)
            for position in fresh if bucket.is_sharded and self._modifier_rank is None else ():
                self._watch.add(Slot(bucket, position))

    @torch.no_grad()
    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        watch = self._watch
        self._watch = _WriteWatch()
        try:
            if error_type is None:
                self._refuse_ties()
                watch.keep_common_writes()
            if self._modifier_rank is not None and error_type is None:
                for param in self._params:
                    broadcast_edit(param._ds_slot.bucket, param._ds_slot.position, self._modifier_rank)
        finally:
            for bucket, positions in self._by_bucket().items():
                drop_own_copies(bucket, positions)

    def _by_bucket(self) -> dict[Bucket, list[int]]:
        positions = defaultdict(list)
        for param in self._params:
            positions[param._ds_slot.bucket].append(param._ds_slot.position)
        return positions

    def _refuse_ties(self) -> None:
        for group in sharing_a_start(self._params):
            if slot := next(filter(None, map(sharded_slot_of, group)), None):
                raise UnsupportedError(
                    f"A parameter of {slot.bucket.label} was made to share memory with another, but ZeRO stage 3 "
                    f"partitions it. Tie them before `initialize`. {TIE_ADVICE}"
                )

    def _check_modifier(self, bucket: Bucket) -> None:
        num_ranks = bucket.sharding.num_shards * bucket.sharding.num_copies
        if self._modifier_rank not in (None, *range(num_ranks)):
            raise UsageError(
                f"modifier_rank is {self._modifier_rank}, but the parameters are sharded over ranks 0 to "
                f"{num_ranks - 1}."
            )


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Gather the full model once, so that generating needs no other rank. Every rank enters the context.

    Args:
        model: A model, or its engine.

    Yields:
        The same object.
    """
    with GatheredParameters(model.parameters()):
        yield model


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Have `parameter` gathered whenever `module` runs.

    A parameter that is read from its owner, as in `self.other.weight`, is gathered without this.

    Args:
        module: The module that uses the parameter.
        parameter: A parameter of another module.
    """
    if not isinstance(parameter, nn.Parameter):
        raise UsageError(f"An external parameter must be a torch.nn.Parameter, not a {type(parameter).__name__}.")
    externals = vars(module).setdefault("_ds_externals", {})
    if not externals:
        module.register_forward_pre_hook(_gather_externals)
    externals[parameter] = None


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Undo `register_external_parameter`.

    Args:
        module: The module that the parameter is registered with.
        parameter: That parameter.
    """
    if vars(module).get("_ds_externals", {}).pop(parameter, True):
        raise UsageError(f"That parameter is not registered with this {type(module).__name__}.")


def _gather_externals(module: nn.Module, _args: Any) -> None:
    for param in vars(module)["_ds_externals"]:
        if slot := sharded_slot_of(param):
            slot.bucket.hold_in_pass()
