"""Which work is ordered before which, as vector clocks, and what it costs.

Every kernel runs at once, so values are right even where a wait is missing. The clocks show what CUDA would not
promise. A stream is a number: eight times its id, plus its device.
"""

import ctypes
import functools
import os
import sys
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torchgen

DEVICES, TAG = 8, 1 << 54  # As in device.cpp.
_OWN_CODE = (
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.__file__) + "/contextlib",
)
_INDEXING = {"aten::index", "aten::_index_put_impl_"}  # Their indices may be on the host.
_NO_KERNEL = {"aten::empty", "aten::empty_strided", "aten::resize_"}
_RESULT_ON_HOST = {
    f"aten::{name}" for name in ("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount")
} | {f"aten::{name}" for name in ("_unique", "_unique2", "unique_dim", "unique_consecutive")}
_OPERATORS = (
    (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text().split("\n- func: ")
)
_REFUSE_HOST_SCALARS = {
    op.partition("(")[0] for op in _OPERATORS if "CUDA" in op and "NoCheck" not in op and "structured" not in op
}
_SYNC_MESSAGE = "called a synchronizing CUDA operation"

Clock = dict[int, int]


class Use(NamedTuple):
    base: int
    start: int
    end: int
    written: bool
    device: int  # -1 for the host.
    dim: int = 1
    nbytes: int = 0
    is_mask: bool = False


class Access(NamedTuple):
    stream: int
    time: int
    what: str
    where: tuple


@dataclass
class Block:
    """One allocation on the device."""

    nbytes: int
    stream: int
    accesses: dict = field(default_factory=lambda: defaultdict(dict))  # {stream: {(start, end, written): Access}}
    recorded: set = field(default_factory=set)  # By record_stream.
    arriving: dict = field(default_factory=dict)  # {function that delivers a collective's result: Use}

    @property
    def size(self) -> int:
        """Rounded up, as by CUDA's caching allocator."""
        return -(-self.nbytes // 512) * 512


@dataclass(eq=False)
class HostCopy:
    """A copy with pinned memory that the host has not waited for. A download's target holds NaN until then."""

    use: Use
    access: Access
    contents: bytes | None


def where() -> tuple:
    """The innermost calls outside torch and this package."""
    frame, found = sys._getframe(2), []
    while frame and len(found) < 5:
        if not frame.f_code.co_filename.startswith(_OWN_CODE):
            found.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def lines(calls: tuple) -> str:
    return " < ".join(f"{'/'.join(file.split(os.sep)[-2:])}:{line}" for file, line in calls) or "autograd"


def _merge(clock: Clock, other: Clock) -> None:
    for stream, time in other.items():
        if time > clock.get(stream, 0):
            clock[stream] = time


def _after(clock: Clock, access: Access) -> bool:
    return clock.get(access.stream, 0) >= access.time


def _overlap(one: Use, other: Use) -> bool:
    return one.start < other.end and other.start < one.end


def _locked(method):
    @functools.wraps(method)
    def call(self, *args):
        with self.lock:
            return method(self, *args)

    return call


class Checker:
    """Read `problems`, `counts`, `syncs`, `allocated` and `peak`; set `capacity`. The rest is called by the device."""

    def __init__(self) -> None:
        self.native, self.lock = None, threading.RLock()
        self.problems: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.syncs: Counter[str] = Counter()  # Where the host waited for the device.
        self.allocated, self.peak, self.capacity = 0, 0, 80 << 30
        self.sync_debug_mode = 0  # As torch.cuda.set_sync_debug_mode sets it: 1 warns and 2 raises.
        self.blocks: dict[int, Block] = {}
        self._clocks: dict[int, Clock] = defaultdict(dict)
        self._host: Clock = {}  # What the host knows to be done. All its threads count as one.
        self._pinned: dict[int, int] = {}
        self._copies: list[HostCopy] = []
        self._last_free: dict[int, int] = {}
        self._freed_in_use: dict[int, list] = defaultdict(list)
        self._device: int | None = None

    def reset(self) -> None:
        """Start the counts and the peak anew. Problems stay."""
        self.counts.clear()
        self.syncs.clear()
        self.peak = self.allocated

    @property
    def requested(self) -> int:
        """`allocated`, before rounding."""
        return sum(block.nbytes for block in list(self.blocks.values()))

    @contextmanager
    def no_problems(self) -> Iterator[None]:
        """Fail with the problems found so far when the block ends, and forget them."""
        try:
            yield
        finally:
            problems = list(self.problems)
            self.problems.clear()
            assert not problems, "\n".join(["The stand-in GPU found:", *problems])

    # Memory. As with CUDA's caching allocator, a stream may hand out again at once what was allocated on it and freed.

    @_locked
    def allocate(self, address: int, size: int, stream: int) -> bool:
        block = Block(size, stream)
        if self.allocated + block.size > self.capacity:
            return False
        if self._device not in (None, stream % DEVICES):
            found = f"memory on cuda:{self._device}, and on cuda:{stream % DEVICES} at {lines(where())}"
            self.problems[f"second device: {found}"] += 1
        self._device = stream % DEVICES if self._device is None else self._device
        for freed_at, access in self._freed_in_use.pop(stream, ()):
            self._expect(self._now(stream), access, "freed in use", f"freed at {lines(freed_at)}")
        if time := self._last_free.get(stream):
            earlier = Access(stream, time, "earlier work in memory that was allocated", where())
            block.accesses[stream][address, address + size, True] = earlier
        self.blocks[address] = block
        self.allocated += block.size
        self.peak = max(self.peak, self.allocated)
        return True

    @_locked
    def free(self, address: int) -> None:
        block = self.blocks[address]
        for deliver in list(block.arriving):
            deliver()
        del self.blocks[address]
        self.allocated -= block.size
        clock = self._now(block.stream)
        self._last_free[block.stream] = clock.get(block.stream, 0)
        for stream in block.accesses.keys() - block.recorded - {block.stream}:
            if not _after(clock, last := max(block.accesses[stream].values())):
                self._freed_in_use[block.stream].append((where(), last))

    @_locked
    def record_stream(self, address: int, stream: int) -> None:
        if address:
            self.blocks[self._block_around(address)].recorded.add(stream)

    @_locked
    def pin(self, address: int, size: int, _stream: int = 0) -> bool:
        self._pinned[address] = address + size
        return True

    @_locked
    def free_pinned(self, address: int, waits_for_copies: bool = True) -> None:
        region = Use(address, address, self._pinned.pop(address), True, -1)
        for copy in [copy for copy in self._copies if _overlap(copy.use, region)]:
            if not waits_for_copies:
                self._expect({}, copy.access, "freed in use", f"host memory unregistered at {lines(where())}")
            self._settle(copy, is_done=True)

    @_locked
    def is_pinned(self, address: int) -> bool:
        return address in self._pinned or any(start <= address < end for start, end in self._pinned.copy().items())

    # Streams and events. An event is a copy of a clock.

    @_locked
    def record(self, stream: int) -> Clock:
        return dict(self._now(stream))

    @_locked
    def wait(self, stream: int, event: Clock) -> None:
        _merge(self._clocks[stream], event)

    @_locked
    def host_sees(self, event: Clock) -> None:
        _merge(self._host, event)
        for copy in [copy for copy in self._copies if _after(self._host, copy.access)]:
            self._settle(copy, is_done=True)

    @_locked
    def sync_event(self, event: Clock, why: str = "event") -> None:
        self.counts["host syncs"] += 1
        self.syncs[f"{why} at {lines(where())}"] += 1
        self.host_sees(event)

    def sync_stream(self, stream: int, why: str = "stream") -> None:
        self.sync_event(self.record(stream), why)
        if self.sync_debug_mode == 2:
            raise RuntimeError(_SYNC_MESSAGE)
        if self.sync_debug_mode == 1:
            warnings.warn(_SYNC_MESSAGE, stacklevel=1)

    @_locked
    def sync_device(self, device: int) -> None:
        streams = [stream for stream in list(self._clocks) if stream % DEVICES == device]
        self.sync_event({stream: self._clocks[stream].get(stream, 0) for stream in streams}, "device")

    # Operators.

    @_locked
    def before(self, name: str, overload: str, uses: list, stream: int, _non_blocking: bool) -> None:
        uses = [Use(*use) for use in uses]
        if name != "aten::copy_":
            takes_scalars = f"{name}.{overload}".removeprefix("aten::").rstrip(".") not in _REFUSE_HOST_SCALARS
            indices = range(1, len(uses) - (name != "aten::index")) if name in _INDEXING else ()
            devices = {
                use.device
                for at, use in enumerate(uses)
                if use.device >= 0 or not (at in indices or (takes_scalars and not use.dim and not use.written))
            }
            if len(devices) > 1 or devices == {-1}:
                found = " and ".join(
                    "cpu" if at < 0 else f"cuda:{at}" for at in sorted(devices | {stream % DEVICES})[::-1]
                )
                raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}! ({name})")
        if name not in _NO_KERNEL:
            self.launch(stream, name, uses)

    @_locked
    def after(self, name: str, _overload: str, uses: list, stream: int, non_blocking: bool) -> None:
        if name in _NO_KERNEL:
            return
        uses, access = [Use(*use) for use in uses], Access(stream, self._clocks[stream][stream], name, where())
        for use in uses:
            if use.written and use.device >= 0 and use.end > use.start:
                self.blocks[self._block_around(use.base)].accesses[stream][use.start, use.end, True] = access
        host = next((use for use in uses if use.device < 0 and (use.dim or name == "aten::copy_")), None)
        if host is None:
            self.counts["launches"] += name != "aten::_local_scalar_dense"
            masks = [use.is_mask for use in uses[1:-1]] if name in _INDEXING else []
            is_masked_fill = name == "aten::_index_put_impl_" and len(uses) == 4 and uses[2].device < 0
            if name in _RESULT_ON_HOST or (any(masks) and not is_masked_fill):
                self.sync_stream(stream, name)
        elif host.nbytes:
            self.counts["D2H bytes" if host.written else "H2D bytes"] += host.nbytes
            non_blocking = non_blocking and name == "aten::copy_"
            if non_blocking and host.nbytes == host.end - host.start and self.is_pinned(host.start):
                self._copies.append(HostCopy(host, access, ctypes.string_at(host.start, host.nbytes)))
                self.native.watch_host(True)
                if host.written:
                    ctypes.memset(host.start, 0xFF, host.nbytes)
            elif host.written or not non_blocking:
                self.sync_stream(stream, f"blocking {'D2H' if host.written else 'H2D'} copy")

    @_locked
    def launch(self, stream: int, name: str, uses: list[Use]) -> None:
        """Queue work on the stream, and check it against all that touched the same bytes from elsewhere."""
        clock = self._now(stream)
        clock[stream] = clock.get(stream, 0) + 1
        access = Access(stream, clock[stream], name, where())
        for use in uses:
            if use.end == use.start:
                continue
            if use.device < 0:
                self._meet_copies(use, clock if name == "aten::copy_" else {}, access)
                continue
            block = self.blocks.get(base := self._block_around(use.base))
            if block is None or use.end > base + block.size:
                raise RuntimeError(f"CUDA error: an illegal memory access was encountered ({name} on freed storage)")
            for deliver in [deliver for deliver, target in block.arriving.items() if _overlap(target, use)]:
                deliver()
            for other, earlier in block.accesses.items():
                for (start, end, written), first in list(earlier.items()) if other != stream else ():
                    if _after(self._host, first):
                        del earlier[start, end, written]
                    elif (written or use.written) and start < use.end and use.start < end:
                        self._expect(clock, first, "race", access, use.written)
            for other in [other for other, earlier in block.accesses.items() if not earlier]:
                del block.accesses[other]
            block.accesses[stream][use.start, use.end, use.written] = access

    def host_operator(self, name: str, _overload: str, uses: list, _stream: int, _flag: bool) -> None:
        if name not in _NO_KERNEL and all(use[4] < 0 for use in uses):
            for use in map(Use._make, uses):
                # Gloo's threads come here too, and whoever holds the lock may be waiting for them.
                if any(_overlap(copy.use, use) for copy in list(self._copies)):
                    with self.lock:
                        self._meet_copies(use, {}, Access(-1, 0, name, where()))

    def _block_around(self, address: int) -> int:
        """Where the allocation with this address starts, if there is one. A storage may be a slice of another."""
        if address in self.blocks:
            return address
        return next((start for start, block in self.blocks.items() if 0 <= address - start < block.nbytes), address)

    def _now(self, stream: int) -> Clock:
        _merge(self._clocks[stream], self._host)
        return self._clocks[stream]

    def _expect(self, clock: Clock, first: Access, kind: str, then: Access | str, writes: bool = False) -> None:
        if not _after(clock, first):
            name = lambda stream: "the host" if stream < 0 else f"stream {stream // DEVICES}"  # noqa: E731
            if isinstance(then, Access):
                then = f"{then.what} {'writes' if writes else 'reads'} on {name(then.stream)} at {lines(then.where)}"
            earlier = f"{first.what} on {name(first.stream)} at {lines(first.where)}"
            self.problems[f"{kind}: {then}, without waiting for {earlier}"] += 1

    def _meet_copies(self, use: Use, clock: Clock, access: Access) -> None:
        for copy in list(self._copies):
            if _overlap(copy.use, use) and (copy.use.written or use.written):
                self._expect(clock, copy.access, "race on pinned memory", access, use.written)
                self._settle(copy, is_done=False)

    def _settle(self, copy: HostCopy, is_done: bool) -> None:
        """Put a download's bytes in place. Comparing first finds writers that went around torch."""
        contents, copy.contents = copy.contents, None
        if contents is not None:
            if ctypes.string_at(copy.use.start, len(contents)) != (
                b"\xff" * len(contents) if copy.use.written else contents
            ):
                self._expect({}, copy.access, "race on pinned memory", "the host wrote to it")
            if copy.use.written:
                ctypes.memmove(copy.use.start, contents, len(contents))
        if is_done and copy in self._copies:
            self._copies.remove(copy)
            self.native.watch_host(bool(self._copies))
