"""What only CUDA devices have. Where a machine has none, each function gives the neutral answer."""

import mmap
import os
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import Tensor

from dsbackend.device.pages import bytes_of
from dsbackend.errors import OffloadError

_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def device_count() -> int:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves. Asking does not initialize CUDA, so the caller may still fork."""
    return torch.cuda.device_count()


def uses_nccl(group: dist.ProcessGroup, device: torch.device) -> bool:
    return is_cuda(device) and "cuda:nccl" in dist.get_backend_config(group)


def supports_triton(device: torch.device) -> bool:
    return is_cuda(device) and torch.cuda.get_device_capability()[0] >= 8 and find_spec("triton") is not None


def has_grouped_mm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch's grouped product runs without waiting for the device. Most GPUs have no kernel for it."""
    if not hasattr(torch.nn.functional, "grouped_mm"):
        return False
    if is_cuda(device):
        has_kernel = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
        return has_kernel and dtype == torch.bfloat16
    return device.type == "cpu" and dtype in (torch.float32, torch.bfloat16, torch.float16)


def supports_fp8(device: torch.device) -> bool:
    """Whether `torch._scaled_mm` has kernels for e4m3 and e5m2, as from Ada and Hopper on. AMD's formats differ."""
    return is_cuda(device) and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def has_varlen_flash_attention(query: Tensor) -> bool:
    """Whether torch's flash kernel takes this CUDA tensor. Before torch 2.7 its log-sum-exp has another shape."""
    capability = torch.cuda.get_device_capability(query.device)
    return (
        torch.__version__ >= "2.7"
        and not torch.version.hip
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
        and query.itemsize == 2
        and capability >= (8, 0)
        and query.shape[-1] <= (256 if capability in ((8, 0), (9, 0), (10, 0)) else 192)
    )


def push_nvtx_range(device: torch.device, message: str) -> None:
    if is_cuda(device):
        torch.cuda.nvtx.range_push(message)


def pop_nvtx_range(device: torch.device) -> None:
    if is_cuda(device):
        torch.cuda.nvtx.range_pop()


def use_deterministic_libraries() -> None:
    """Keep cuBLAS and cuDNN from choosing kernels whose results vary, or that round to TF32."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def registered_bytes(nbytes: int, device: torch.device) -> Tensor:
    """Pinned host memory of exactly this size. The mapping is shared, so forking a data loader does not copy it."""
    runtime = torch.cuda.cudart()
    owner_pid = os.getpid()

    def unregister(_region: mmap.mmap) -> None:
        if is_registered and os.getpid() == owner_pid:
            torch.cuda.synchronize(device)  # A copy may still be using it.
            runtime.cudaHostUnregister(address)

    tensor = bytes_of(mmap.mmap(-1, nbytes, flags=mmap.MAP_SHARED), unregister)
    address = tensor.data_ptr()
    status = int(runtime.cudaHostRegister(address, nbytes, _REGISTER_PORTABLE))
    is_registered = status == 0
    if not is_registered:
        raise OffloadError(
            f"Cannot pin {nbytes:,} more bytes of host memory (CUDA error {status}). "
            'Set "pin_memory" to false, or offload to "nvme".'
        )
    return tensor
