"""Gathering partitioned parameters as they are used, in code that every rank runs outside a forward or a backward."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from dsbackend._torch_private import module_converter, set_module_converter, storage_use_count
from dsbackend.distributed import control
from dsbackend.errors import UnsupportedError
from dsbackend.zero.bucket import Bucket, sharded_slot_of
from dsbackend.zero.memory_layouts import TIE_ADVICE, shared_layouts
from dsbackend.zero.own_copies import broadcast_edit, drop_own_copies, gather_own_copies
from dsbackend.zero.partitioned import gather_during_init, partitioned_among
from dsbackend.zero.weight_formats import is_plain


class _ParametersInUse:
    """Parameters that were gathered because a constructor used them, as `nn.init.zeros_(self.child.weight)` does.

    The constructor may go on to write through a view, so each stays gathered until no view of it is left.
    """

    def __init__(self) -> None:
        self._gathered: list[tuple[Any, int, Bucket, int]] = []  # Each with its use count, bucket and position.

    def gather(self, tensors: Sequence[Tensor]) -> None:
        self.partition(everything=False)
        for param in dict.fromkeys(partitioned_among(tensors)):
            slot = sharded_slot_of(param)
            assert slot is not None
            gather_own_copies(slot.bucket, [slot.position])
            self._gathered.append((param, storage_use_count(param), *slot))

    def partition(self, everything: bool) -> None:
        """Partition them again, with rank 0's values. Unless `everything`, those that have views stay gathered."""
        self.refuse_shared_memory(())
        gathered, self._gathered = self._gathered, []
        for param, use_count, bucket, position in gathered:
            has_views = storage_use_count(param) > use_count
            if not everything and control.all_reduce_flags(bucket.weight_group, has_views, 1, "zero.Init"):
                self._gathered.append((param, use_count, bucket, position))
                continue
            broadcast_edit(bucket, position, modifier_rank=0)
            drop_own_copies(bucket, [position])

    def refuse_shared_memory(self, new: Iterable[nn.Parameter]) -> None:
        """Each parameter is partitioned alone, which would silently untie those that share memory."""
        params = dict.fromkeys([*(param for param, *_ in self._gathered), *new])
        with_values = [p for p in params if not (nn.parameter.is_lazy(p) or p.is_meta) and is_plain(p) and p.numel()]
        if len(with_values) > 1 and shared_layouts(with_values):
            raise UnsupportedError(f"Two parameters share memory, which zero.Init cannot partition. {TIE_ADVICE}")

    def forget(self) -> None:
        """Drop the copies without a collective. After an error the other ranks may not be there to join one."""
        while self._gathered:
            _, _, bucket, position = self._gathered.pop()
            drop_own_copies(bucket, [position])


in_use = _ParametersInUse()


@contextmanager
def gathering_on_use() -> Iterator[None]:
    plain_convert = module_converter()

    def convert(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """`Module.to` and its kin only change a partitioned parameter's dtype, which needs no gather."""
        in_use.partition(everything=True)
        token = gather_during_init.set(None)
        try:
            return plain_convert(module, *args, **kwargs)
        finally:
            gather_during_init.reset(token)

    token = gather_during_init.set(in_use.gather)
    set_module_converter(convert)
    try:
        yield
        in_use.partition(everything=True)
    finally:
        set_module_converter(plain_convert)
        gather_during_init.reset(token)
        in_use.forget()
