"""What a cluster can do: the known cards, and files of measured ones."""

from math import hypot
from pathlib import Path
from typing import Annotated, cast

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from dsbackend.device.peak_rates import peak_tflops
from dsbackend.errors import ConfigError

GIB = 2**30
USABLE_SHARE = 0.9  # Of a GPU; the rest goes to CUDA, NCCL and fragmentation.

_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Link(_Record):
    gb_per_s: _Rate  # What one rank sends in a large collective.
    latency_us: _Amount  # For each step of a ring.
    overlap: float = Field(default=0.85, ge=0, le=1)  # The share of a transfer that computation beside it can hide.


class Rates(_Record):
    """Sustained TFLOP/s. Memory traffic is priced apart, and causal attention counts half."""

    products: _Rate
    attention: _Rate


class Hardware(_Record):
    name: str
    source: str = ""
    is_gpu: bool = True  # A GPU works while the host launches. A CPU rank is its own host.
    memory_gib: _Rate
    peak_tflops: _Rate  # In 16 bits. Only MFU uses it.
    half: Rates
    single: Rates
    fp8_tflops: _Rate | None = None
    memory_gb_per_s: _Rate
    # How fast attention reads keys and values again for each tile of queries. With None, its rate includes that.
    keys_gb_per_s: _Rate | None = None
    launch_us: _Amount = 15  # The host's time for one operator.
    straggling: _Amount = 0  # How much longer a step takes for each doubling of the nodes, which wait for the slowest.
    lockstep: _Amount = 0  # The same for the ranks that share a sample, which wait for each other in every layer.
    gpus_per_node: PositiveInt = 8
    node: Link
    network: Link  # One GPU's share of its node's.
    pcie_gb_per_s: _Rate = 20
    host_gb_per_s: _Rate = 25  # Of one rank's update on the host.
    disk_gb_per_s: _Rate = 2

    def product_seconds(self, arithmetic: float, traffic: float) -> float:
        """From the seconds of each alone. A GPU does both at once, which rounds off the roofline's corner."""
        return hypot(arithmetic, traffic) if self.is_gpu else arithmetic + traffic

    def rates(self, itemsize: int) -> Rates:
        return self.half if itemsize == 2 else self.single


def _peak(card: str) -> float:
    return cast(float, peak_tflops(card))


_DATA_SHEETS = (
    "Peak rates and memory: github.com/stas00/ml-engineering, compute/accelerator/README.md. "
    "Sustained rates: fitted to the runs in benchmarks/plan/published_runs.csv."
)
_H100 = Hardware(
    name="h100",
    source=_DATA_SHEETS,
    memory_gib=79.6,
    peak_tflops=_peak("H100"),
    half=Rates(products=530, attention=650),
    single=Rates(products=50, attention=25),
    fp8_tflops=980,
    memory_gb_per_s=3000,
    keys_gb_per_s=2080,
    straggling=0.007,
    lockstep=0,
    node=Link(gb_per_s=400, latency_us=3),
    network=Link(gb_per_s=36, latency_us=8),
    pcie_gb_per_s=40,
)
_A100 = Hardware(
    name="a100-80gb",
    source=_DATA_SHEETS,
    memory_gib=79.2,
    peak_tflops=_peak("A100"),
    half=Rates(products=220, attention=180),
    single=Rates(products=18, attention=10),
    memory_gb_per_s=1800,
    keys_gb_per_s=2200,
    straggling=0.007,
    lockstep=0.05,
    node=Link(gb_per_s=170, latency_us=3),
    network=Link(gb_per_s=21, latency_us=8),
)
_A100_40GB = _A100.model_copy(
    update={"name": "a100-40gb", "memory_gib": 39.4, "memory_gb_per_s": 1370, "network": Link(gb_per_s=5, latency_us=8)}
)


def _consumer_card(name: str, gib: float, gb_per_s: float, pcie: float, has_fp8: bool) -> Hardware:
    """These have no NVLink and no peer access, so collectives pass through the host, over PCIe both ways."""
    tflops = _peak(name.replace("rtx", "RTX "))
    return Hardware(
        name=name,
        source="The maker's dense 16-bit rate with fp32 sums, and its bandwidth, at usual shares. Not fitted.",
        memory_gib=gib,
        peak_tflops=tflops,
        half=Rates(products=0.85 * tflops, attention=0.6 * tflops),
        single=Rates(products=0.33 * tflops, attention=0.15 * tflops),
        fp8_tflops=1.6 * tflops if has_fp8 else None,
        memory_gb_per_s=0.8 * gb_per_s,
        straggling=_A100.straggling,
        lockstep=_A100.lockstep,
        node=Link(gb_per_s=pcie / 2, latency_us=10),
        network=Link(gb_per_s=0.5, latency_us=50),
        pcie_gb_per_s=pcie,
    )


KNOWN = {
    hardware.name: hardware
    for hardware in (
        _H100,
        _H100.model_copy(update={"name": "h200", "memory_gib": 140.4, "memory_gb_per_s": 4300}),
        _A100,
        _A100_40GB,
        _consumer_card("rtx3090", 23.6, 936, 20, has_fp8=False),
        _consumer_card("rtx4090", 23.6, 1008, 20, has_fp8=True),
        _consumer_card("rtx5090", 31.4, 1792, 40, has_fp8=True),
        Hardware(
            name="cpu",
            source="Round figures for a rank on one core. `dsbackend plan --measure` gives a machine's own.",
            is_gpu=False,
            memory_gib=16,
            peak_tflops=0.1,
            half=Rates(products=0.1, attention=0.05),
            single=Rates(products=0.1, attention=0.05),
            memory_gb_per_s=12,
            node=Link(gb_per_s=2, latency_us=100, overlap=0),
            network=Link(gb_per_s=0.5, latency_us=200, overlap=0.3),
            host_gb_per_s=12,
        ),
    )
}


def load_hardware(name: str) -> Hardware:
    """`name` is one of `KNOWN`, or the path of a file that `dsbackend plan --measure` wrote."""
    if known := KNOWN.get(name.lower()):
        return known
    try:
        return Hardware.model_validate_json(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise ConfigError(
            f"The hardware {name!r} is not one of {', '.join(KNOWN)}, nor a file ({error.strerror}). "
            "`dsbackend plan --measure` writes one for this machine."
        ) from None
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, each['loc'])) or 'the file'}: {each['msg']}" for each in error.errors()]
        raise ConfigError(f"{name} does not describe hardware. {'; '.join(faults)}.") from None


def hardware_like(device_name: str, memory: int) -> Hardware:
    """The known card of this name, or else an A100, with this much memory."""
    name = device_name.lower().replace(" ", "")
    matches = [each for each in KNOWN.values() if each.name.partition("-")[0] in name]
    closest = min(matches, key=lambda each: abs(each.memory_gib * GIB - memory), default=_A100)
    return closest.model_copy(
        update={"memory_gib": memory / GIB, "peak_tflops": peak_tflops(device_name) or closest.peak_tflops}
    )
