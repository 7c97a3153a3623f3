"""`get_accelerator()`: the device-neutral calls that code written for DeepSpeed makes."""

import os
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend._torch_private import call_when_initialized
from dsbackend.device import cuda
from dsbackend.device.current import default_generator, device_type, empty_cache, is_accelerator, module_of
from dsbackend.op_builders import BUILDERS, OpBuilder


class Accelerator:
    """DeepSpeed's interface to a kind of device.

    A method does what the function of its name in torch's device module, such as `torch.cuda`, does. A `device_index`
    of None means the current device. On a CPU there is one device, nothing to wait for, and no allocator, so the
    allocator's statistics read 0.

    Args:
        name: The device type, such as "cuda" or "cpu".
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._device = torch.device(name)
        self._is_accelerator = is_accelerator(self._device)
        self._module = module_of(self._device)
        self.Stream, self.Event = self._module.Stream, self._module.Event
        self.FloatTensor, self.DoubleTensor = self._maker(torch.float32), self._maker(torch.float64)
        self.HalfTensor, self.BFloat16Tensor = self._maker(torch.float16), self._maker(torch.bfloat16)
        self.IntTensor, self.LongTensor = self._maker(torch.int32), self._maker(torch.int64)
        self.ByteTensor = self._maker(torch.uint8)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"dsbackend's accelerator does not have {name!r}. Call torch's device module directly.")

    def device_name(self, device_index: int | str | None = None) -> str:
        return f"{self._name}:{device_index}" if self._is_accelerator and device_index is not None else self._name

    def device(self, device_index: int | None = None) -> AbstractContextManager[Any]:
        return self._module.device(device_index) if self._is_accelerator else nullcontext()

    def current_device(self) -> int | str:
        """Return the current device, in a form that `tensor.to` takes."""
        return self._module.current_device()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def set_device(self, device_index: int) -> None:
        self._module.set_device(device_index)

    def device_count(self) -> int:
        return self._module.device_count()

    def is_available(self) -> bool:
        return self._module.is_available()

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def communication_backend_name(self) -> str:
        return dist.get_default_backend_for_device(self._device)

    def is_synchronized_device(self) -> bool:
        return not self._is_accelerator

    def is_bf16_supported(self) -> bool:
        return not self._is_accelerator or self._module.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def is_triton_supported(self) -> bool:
        return cuda.supports_triton(self._device)

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]

    def synchronize(self, device_index: int | None = None) -> None:
        self._module.synchronize(device_index)

    def current_stream(self, device_index: int | None = None) -> Any:
        return self._module.current_stream(device_index)

    def default_stream(self, device_index: int | None = None) -> Any:
        return self._module.default_stream(device_index) if self._is_accelerator else self.current_stream()

    def stream(self, stream: Any) -> Any:
        return self._module.stream(stream)

    def range_push(self, msg: str) -> None:
        cuda.push_nvtx_range(self._device, msg)

    def range_pop(self) -> None:
        cuda.pop_nvtx_range(self._device)

    def lazy_call(self, callback: Callable[[], None]) -> None:
        """Call back once the device is initialized."""
        if self._is_accelerator:
            call_when_initialized(self._module, callback)
        else:
            callback()

    def visible_devices_envs(self) -> list[str]:
        return ["CUDA_VISIBLE_DEVICES"]

    def set_visible_devices_envs(self, current_env: MutableMapping[str, str], local_accelerator_ids: list[int]) -> None:
        """Choose the devices of a process that is yet to start, in its environment."""
        for name in self.visible_devices_envs():
            current_env[name] = ",".join(map(str, local_accelerator_ids))

    def op_builder_dir(self) -> str:
        return "deepspeed.ops.op_builder"

    def get_op_builder(self, class_name: str) -> type[OpBuilder] | None:
        """Return the builder of this name, such as "FusedAdamBuilder", or None if there is none."""
        return BUILDERS.get(class_name)

    def create_op_builder(self, class_name: str) -> OpBuilder | None:
        builder = self.get_op_builder(class_name)
        return builder() if builder else None

    def get_compile_backend(self) -> str:
        return "inductor"

    def random(self) -> ModuleType:
        return torch.random

    def default_generator(self, device_index: int) -> torch.Generator:
        return default_generator(torch.device(self.device_name(device_index)))

    def manual_seed(self, seed: int) -> None:
        (self._module if self._is_accelerator else torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (self._module.manual_seed_all if self._is_accelerator else torch.manual_seed)(seed)

    def initial_seed(self) -> int:
        return (self._module if self._is_accelerator else torch).initial_seed()

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return (
            self._module.get_rng_state(self.device_name(device_index))
            if self._is_accelerator
            else torch.get_rng_state()
        )

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        if self._is_accelerator:
            self._module.set_rng_state(new_state, self.device_name(device_index))
        else:
            torch.set_rng_state(new_state)

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if self._is_accelerator else tensor

    def unpin_memory(self, tensor: Tensor) -> None:
        """Do nothing, because torch unpins a tensor's memory when it is freed."""

    def is_pinned(self, tensor: Tensor) -> bool:
        return self._is_accelerator and tensor.is_pinned()

    def empty_cache(self) -> None:
        empty_cache(self._device)

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        if self._is_accelerator:
            self._module.reset_peak_memory_stats(device_index)

    def memory_allocated(self, device_index: int | None = None) -> int:
        return self._module.memory_allocated(device_index) if self._is_accelerator else 0

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return self._module.max_memory_allocated(device_index) if self._is_accelerator else 0

    def memory_reserved(self, device_index: int | None = None) -> int:
        return self._module.memory_reserved(device_index) if self._is_accelerator else 0

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return self._module.max_memory_reserved(device_index) if self._is_accelerator else 0

    # torch's older names, which DeepSpeed keeps.
    memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        return self._module.memory_stats(device_index) if self._is_accelerator else {}

    def total_memory(self, device_index: int | None = None) -> int:
        return self._module.mem_get_info(device_index)[1] if self._is_accelerator else _host_bytes("SC_PHYS_PAGES")

    def available_memory(self, device_index: int | None = None) -> int:
        return self._module.mem_get_info(device_index)[0] if self._is_accelerator else _host_bytes("SC_AVPHYS_PAGES")

    def _maker(self, dtype: torch.dtype) -> Callable[..., Tensor]:
        return partial(torch.tensor, dtype=dtype, device=self._name)


def _host_bytes(pages: str) -> int:
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE")


@cache
def get_accelerator() -> Accelerator:
    """Return the process's `Accelerator`, for `DS_ACCELERATOR` or else the device that this machine has."""
    return Accelerator(device_type())
