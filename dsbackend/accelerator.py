"""`get_accelerator()`: the device-neutral calls that DeepSpeed programs make, on torch's own device modules."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dsbackend.comm.device import device_type


class Accelerator:
    """On a CPU there is one device, nothing to wait for, and no allocator with statistics: those read 0."""

    def __init__(self, name: str) -> None:
        self._name, self._is_cuda, self._torch = name, name == "cuda", torch.get_device_module(name)
        self.Stream, self.Event = self._torch.Stream, self._torch.Event

    def device_name(self, device_index: int | str | None = None) -> str:
        return f"cuda:{device_index}" if self._is_cuda and device_index is not None else self._name

    def device(self, device_index: int | None = None) -> AbstractContextManager[Any]:
        return torch.cuda.device(device_index) if self._is_cuda else nullcontext()

    def current_device(self) -> int | str:
        return self._torch.current_device()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def set_device(self, device_index: int) -> None:
        self._torch.set_device(device_index)

    def device_count(self) -> int:
        return self._torch.device_count()

    def is_available(self) -> bool:
        return self._torch.is_available()

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def communication_backend_name(self) -> str:
        return "nccl" if self._is_cuda else "gloo"

    def is_synchronized_device(self) -> bool:
        return not self._is_cuda

    def is_bf16_supported(self) -> bool:
        return not self._is_cuda or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]

    def synchronize(self, device_index: int | None = None) -> None:
        self._torch.synchronize(device_index)

    def current_stream(self, device_index: int | None = None) -> Any:
        return self._torch.current_stream(device_index)

    def stream(self, stream: Any) -> Any:
        return self._torch.stream(stream)

    def manual_seed(self, seed: int) -> None:
        (torch.cuda if self._is_cuda else torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._is_cuda else torch.manual_seed)(seed)

    def initial_seed(self) -> int:
        return (torch.cuda if self._is_cuda else torch).initial_seed()

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return torch.cuda.get_rng_state(self.device_name(device_index)) if self._is_cuda else torch.get_rng_state()

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        if self._is_cuda:
            torch.cuda.set_rng_state(new_state, self.device_name(device_index))
        else:
            torch.set_rng_state(new_state)

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if self._is_cuda else tensor

    def empty_cache(self) -> None:
        if self._is_cuda:
            torch.cuda.empty_cache()

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        if self._is_cuda:
            torch.cuda.reset_peak_memory_stats(device_index)

    def memory_allocated(self, device_index: int | None = None) -> int:
        return torch.cuda.memory_allocated(device_index) if self._is_cuda else 0

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return torch.cuda.max_memory_allocated(device_index) if self._is_cuda else 0

    def memory_reserved(self, device_index: int | None = None) -> int:
        return torch.cuda.memory_reserved(device_index) if self._is_cuda else 0

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return torch.cuda.max_memory_reserved(device_index) if self._is_cuda else 0


@cache
def get_accelerator() -> Accelerator:
    return Accelerator(device_type())
