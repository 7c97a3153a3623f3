"""The peak rates of common GPUs, of which MFU is a share."""

import re

# Dense 16-bit TFLOP/s with fp32 sums, as their makers state them. A longer name comes before one that is part of it.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "MI300X": 1307,
    "RTX 3090": 71,
    "RTX 4090": 165,
    "RTX 5090": 210,
}


def peak_tflops(device_name: str) -> float | None:
    """For a name as `torch.cuda.get_device_name` gives it. None if it is unknown, or a part or a variant of a card."""
    if re.search(r"\b(MIG|Ti|Laptop)\b", device_name):
        return None
    return next((rate for name, rate in _PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", device_name)), None)
