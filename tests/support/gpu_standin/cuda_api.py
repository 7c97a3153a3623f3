"""`torch.cuda`: its Python stays, and gets the C functions that a CPU build lacks."""

import os
import time
from types import SimpleNamespace

import torch

from tests.support.gpu_standin import attention
from tests.support.gpu_standin.checks import DEVICES, Checker

_CUDA = 1  # c10::DeviceType::CUDA
_libraries = []  # A library's kernels go away with it.


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)

    def record(self, stream=None):
        super().record(stream or torch.cuda.current_stream())
        self._recorded_at = time.perf_counter()

    def wait(self, stream=None):
        super().wait(stream or torch.cuda.current_stream())

    def elapsed_time(self, end):
        return 1000 * (end._recorded_at - self._recorded_at)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, **identity) if identity else super().__new__(cls, f"cuda:{index}")

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    @property
    def cuda_stream(self):
        return self.stream_id


def install(checker: Checker) -> None:
    native, cuda = checker.native, torch.cuda
    device = lambda: native.current() % DEVICES  # noqa: E731
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    num_visible = min(len(visible.split(",")), DEVICES) if visible else DEVICES

    def exchange_device(index):
        before = device() if index >= 0 else -1
        native.set_device(index)
        return before

    def set_device(index):
        cuda.init()
        native.set_device(index)

    def set_stream(stream_id, device_index, device_type):
        native.set_device(device_index)
        native.set_stream(device_index, stream_id)

    def memory_stats(_index):
        sizes = {"all": {"current": checker.allocated, "peak": checker.peak}}
        return {"allocated_bytes": sizes, "reserved_bytes": sizes, "active_bytes": sizes, "num_alloc_retries": 0}

    def reset_peak(_index):
        checker.peak = checker.allocated

    functions = {
        "getDeviceCount": lambda: num_visible,
        "getDevice": device,
        "setDevice": set_device,
        "getCurrentStream": lambda index: (native.stream_of(index), index, _CUDA),
        "getCurrentRawStream": native.stream_of,
        "getDefaultStream": lambda index: (0, index, _CUDA),
        "setStream": set_stream,
        "synchronize": lambda: checker.sync_device(device()),
        "memoryStats": memory_stats,
        "resetPeakMemoryStats": reset_peak,
        "set_sync_debug_mode": lambda mode: setattr(checker, "sync_debug_mode", mode),
        "get_sync_debug_mode": lambda: checker.sync_debug_mode,
        "sleep": lambda _cycles: checker.launch(native.current(), "a sleep", []),
        "isCurrentStreamCapturing": lambda: False,
        **dict.fromkeys(["init", "emptyCache", "getArchFlags", "ipc_collect"], lambda: None),
    }
    for name, function in functions.items():
        setattr(torch._C, f"_cuda_{name}", function)
    torch._C._nccl_version, torch._C._nccl_version_suffix = lambda: 2 << 32 | 27 << 16, lambda: b""
    cuda.graphs._cuda_isCurrentStreamCapturing = torch._C._cuda_isCurrentStreamCapturing
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    cuda._exchange_device = cuda._maybe_exchange_device = exchange_device
    cuda._device_count_nvml = lambda: num_visible
    cuda._get_device_properties = lambda _index: SimpleNamespace(
        name="stand-in", major=8, minor=0, total_memory=checker.capacity, multi_processor_count=108
    )
    cuda._cudart = SimpleNamespace(
        cudaMemGetInfo=lambda _index: (checker.capacity - checker.allocated, checker.capacity),
        cudaHostRegister=lambda address, size, _flags: int(not checker.pin(address, size)),
        cudaHostUnregister=lambda address: checker.free_pinned(address, False) or 0,
    )
    cuda.nvtx._nvtx = SimpleNamespace(**dict.fromkeys(["rangePushA", "rangePop", "markA"], lambda *_: 0))
    torch.accelerator.empty_cache = cuda.empty_cache
    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    for generator in cuda.default_generators:
        native.add_generator(generator._cdata)
    _patch_storage(checker)
    _add_operators(checker)


def _patch_storage(checker: Checker) -> None:
    base = torch._C.StorageBase

    def new(cls, *args, **options):
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return base.__new__(cls, *args, **options)
        make = torch.empty if not args or isinstance(args[0], int) else torch.tensor
        return make(args[0] if args else 0, dtype=torch.uint8, device=options["device"]).untyped_storage()

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return base.resize_(storage, size)
        checker.native.resize_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize_


def _add_operators(checker: Checker) -> None:
    _libraries.append(aten := torch.library.Library("aten", "IMPL"))

    def record_stream(tensor, stream):
        checker.record_stream(tensor.untyped_storage().data_ptr(), stream.stream_id * DEVICES + stream.device_index)

    def addmm(
        total, left, right, out_dtype, *, out=None, **scales
    ):  # The CPU has no 16-bit products with fp32 results.
        result = torch.addmm(total.float(), left.float(), right.float(), **scales).to(out_dtype)
        return result if out is None else out.copy_(result)

    attention.add_operators(aten)
    aten.impl("record_stream", record_stream, "CUDA")
    aten.impl("mm.dtype", lambda left, right, out_dtype: (left.float() @ right.float()).to(out_dtype), "CUDA")
    for name in "addmm.dtype", "addmm.dtype_out":
        aten.impl(name, addmm, "CUDA")
    for name, kernel in ("softmax.int", torch._softmax), ("log_softmax.int", torch._log_softmax):
        for key in "CUDA", "AutogradCUDA":  # Else they ask for a half-to-float form that only CUDA has.
            aten.impl(name, lambda x, dim, dtype=None, kernel=kernel: kernel(x.to(dtype or x.dtype), dim, False), key)
