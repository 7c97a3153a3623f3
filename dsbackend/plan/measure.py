"""Timing this machine's products, memory and collectives. All ranks of a job measure at once, as they will train."""

import platform
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.device.cuda import supports_fp8
from dsbackend.device.current import accelerator_properties, is_accelerator, synchronize
from dsbackend.device.memory import memory_for
from dsbackend.device.node import ranks_on_this_node
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.mesh import Mesh
from dsbackend.plan.hardware import GIB, KNOWN, Hardware, Link, Rates, hardware_like
from dsbackend.sharding.dims import ParallelDims
from dsbackend_kernels.float8 import multiply_float8

_LABEL = "the planner's measurement"
_SECONDS = 0.25  # For each figure.
_LOSS_OF_SPEED = 0.5  # A product's operands may be in a cache. Its traffic then never explains more of its time.


def nominal_hardware(device: torch.device) -> Hardware:
    """The known hardware that is most like this rank's, with its memory and its number of neighbours."""
    memory = memory_for(device).capacity()
    if is_accelerator(device):
        like = hardware_like(next(accelerator_properties()).name, memory)
    else:
        like = KNOWN["cpu"].model_copy(update={"memory_gib": memory / GIB})
    return like.model_copy(update={"gpus_per_node": ranks_on_this_node()})


def measure_hardware(world: Group) -> Hardware:
    """Every rank calls it, and gets the same. What it cannot show, such as a lone node's network, stays nominal."""
    device = world.device
    timer = _Timer(world)
    nominal = nominal_hardware(device)
    bandwidth = timer.memory_speed(device)
    half, single = (timer.rates(dtype, bandwidth) for dtype in (torch.bfloat16, torch.float32))
    name = next(accelerator_properties()).name if nominal.is_gpu else platform.processor() or "cpu"
    found: dict[str, object] = {
        "name": name,
        "source": f"Measured on {world.size} rank(s) with torch {torch.__version__}.",
        "half": half,
        "keys_gb_per_s": None,
        "single": single,
        "peak_tflops": max(nominal.peak_tflops * nominal.is_gpu, half.products, single.products),
        "memory_gb_per_s": bandwidth / 1e9,
        "host_gb_per_s": (timer.memory_speed(torch.device("cpu")) if nominal.is_gpu else bandwidth) / 1e9,
        "launch_us": timer.launch() * 1e6,
        "fp8_tflops": timer.fp8_rate() if supports_fp8(device) else None,
    }
    if nominal.is_gpu:
        found["pcie_gb_per_s"] = timer.bus_speed() / 1e9
    on_a_node = min(control.all_gather_json(world, nominal.gpus_per_node, _LABEL))
    mesh = Mesh(ParallelDims.of(world.size, tp=on_a_node if world.size % on_a_node == 0 else 1), device)
    for key, axis in (("node", "tp"), ("network", "dp")):
        if mesh[axis].size > 1:
            found[key] = timer.link(mesh[axis])
    ours = nominal.model_copy(update=found).model_dump(mode="json")
    return Hardware.model_validate(control.all_gather_json(world, ours, _LABEL)[0])


class _Timer:
    def __init__(self, world: Group) -> None:
        self._world = world
        self._device = world.device
        self._is_gpu = is_accelerator(world.device)

    def seconds(self, run: Callable[[], object]) -> float:
        """For one call, on the slowest rank. All ranks make equally many calls, so it may be a collective."""

        def timed(count: int) -> float:
            synchronize(self._device)
            start = time.perf_counter()
            for _ in range(count):
                run()
            synchronize(self._device)
            return max(control.all_gather_json(self._world, (time.perf_counter() - start) / count, _LABEL))

        timed(1)
        count = max(int(_SECONDS / 3 / timed(1)), 1)
        return statistics.median(timed(count) for _ in range(3))

    def memory_speed(self, device: torch.device) -> float:
        numel = 2**26 if is_accelerator(device) else 2**22
        first, second, out = (torch.ones(numel, device=device) for _ in range(3))
        return 3 * first.nbytes / self.seconds(lambda: torch.add(first, second, out=out))

    def bus_speed(self) -> float:
        on_host = torch.ones(2**24, pin_memory=True)
        on_device = on_host.to(self._device)
        return on_host.nbytes / self.seconds(lambda: on_device.copy_(on_host, non_blocking=True))

    def rates(self, dtype: torch.dtype, bandwidth: float) -> Rates:
        """Of forward and backward, in the shapes of a layer."""
        tokens, width, size = (8192 // (1 if dtype.itemsize == 2 else 4), 4096, 128) if self._is_gpu else (512, 512, 64)
        x, weight = self._random((tokens, width), dtype), self._random((2 * width, width), dtype)
        seconds = self._both_passes(F.linear, x, weight)
        traffic = 0 if self._is_gpu else 3 * (3 * x.nbytes + weight.nbytes) / bandwidth
        products = 6 * tokens * weight.numel() / max(seconds - traffic, seconds * _LOSS_OF_SPEED)
        heads = [self._random((1, tokens, width // size, size), dtype).transpose(1, 2) for _ in range(3)]
        seconds = self._both_passes(partial(F.scaled_dot_product_attention, is_causal=True), *heads)
        return Rates(products=products / 1e12, attention=3.5 * 2 * tokens**2 * width / seconds / 1e12)

    def fp8_rate(self) -> float:
        x = torch.randn(4096, 4096, device=self._device).to(torch.float8_e4m3fn)
        scale = torch.ones((), device=self._device)
        return 2 * 4096**3 / self.seconds(lambda: multiply_float8(x, scale, x, scale, torch.bfloat16, False)) / 1e12

    def launch(self) -> float:
        """A forward's time for each operator, on tensors so small that only the host works. Backward takes as long."""
        layers = [layer for _ in range(16) for layer in (nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())]
        model = nn.Sequential(*layers).to(self._device)
        x = self._random((4, 8), torch.float32)
        return self.seconds(lambda: model(x).sum().backward()) / (2 * len(layers))

    def link(self, group: Group) -> Link:
        group.connect()
        steps = 2 * (group.size - 1)

        def collectives(numel: int, beside: Callable[[], object] = lambda: None) -> float:
            full, shard = torch.zeros(numel * group.size, device=self._device), torch.zeros(numel, device=self._device)

            def run() -> None:
                for start in (
                    lambda: group.all_gather(full, shard, _LABEL),
                    lambda: group.reduce_scatter(shard, full, _LABEL),
                ):
                    work = start()
                    beside()
                    work.wait()

            return self.seconds(run)

        numel = (2**25 if self._is_gpu else 2**20) // group.size
        small, large = collectives(16), collectives(numel)
        x = self._random(
            (4096, 4096) if self._is_gpu else (256, 256), torch.bfloat16 if self._is_gpu else torch.float32
        ).detach()
        one = self.seconds(lambda: x @ x)
        count = max(round(large / one), 1)  # Twice a collective's time, so that all of it could hide.
        together = collectives(numel, lambda: [x @ x for _ in range(count)])
        overlap = min(max((large + 2 * count * one - together) / large, 0), 1)
        speed = steps * numel * 4 / max(large - small, large / 2)
        return Link(gb_per_s=speed / 1e9, latency_us=small / steps * 1e6, overlap=overlap)

    def _both_passes(self, function: Callable[..., Tensor], *inputs: Tensor) -> float:
        gradient = torch.randn_like(function(*inputs))
        return self.seconds(lambda: torch.autograd.grad(function(*inputs), inputs, gradient))

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self._device, requires_grad=True)
