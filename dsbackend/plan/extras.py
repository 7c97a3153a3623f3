"""Options that change a job's arithmetic. They are used only if they are allowed, and otherwise reported."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dsbackend.plan.job import Job, with_keys
from dsbackend.plan.pricing import Estimate
from dsbackend.plan.search import Fixed, Search

_NEGLIGIBLE = 0.005  # Of the time.
EXTRAS: dict[str, dict[str, Any]] = {
    "fused-kernels": {"dsbackend.fused_kernels": True},
    "fp8": {"quantization.subchannel.enabled": True, "dsbackend.compile": True},
    "8bit-state": {"dsbackend.optimizer_state": "8bit"},
    "quantized-weights": {"zero_optimization.zero_quantized_weights": True},
    "quantized-gradients": {"zero_optimization.zero_quantized_gradients": True},
}


def with_extras(job: Job, names: Sequence[str]) -> Job:
    return replace(job, raw=with_keys(job.raw, {key: value for name in names for key, value in EXTRAS[name].items()}))


def usable_extras(search: Search) -> list[str]:
    """Those that the config lacks, and that the hardware and the optimizer could use."""
    job = search.job
    is_adam = job.config.optimizer is None or "adam" in str(job.config.optimizer.type).lower()
    is_usable = {"fp8": job.hardware.fp8_tflops is not None and not search.parts.model.packed, "8bit-state": is_adam}
    return [name for name in EXTRAS if is_usable.get(name, True) and with_extras(job, [name]).raw != job.raw]


def best_with_extras(
    search: Search, allowed: Sequence[str], count: int, must_fit: bool = True
) -> tuple[list[Estimate], list[str]]:
    """The best layouts, and those of the allowed extras that they use. One that gains nothing is left out."""
    job, parts, fixed = search.job, search.parts, search.fixed
    used = [name for name in usable_extras(search) if name in allowed]
    found = (Search(with_extras(job, used), parts, fixed) if used else search).best(count, must_fit)
    if not (found and used and must_fit):
        return found, used
    nearby = Fixed.at_degrees_of(found[0].layout, fixed)
    num_tried = len(used)
    for name in used[::-1]:
        fewer = [other for other in used if other != name]
        without = Search(with_extras(job, fewer), parts, nearby).best(1)
        if without and without[0].seconds <= found[0].seconds * (1 + _NEGLIGIBLE):
            used = fewer
    return (found if len(used) == num_tried else Search(with_extras(job, used), parts, fixed).best(count)), used


def gains_of_extras(search: Search, best: Estimate) -> dict[str, Estimate]:
    """The best layout with each extra that is not in use, at the same degrees."""
    nearby = Fixed.at_degrees_of(best.layout, search.fixed)
    gains = {}
    for name in usable_extras(Search(best.job, search.parts, nearby)):
        for estimate in Search(with_extras(best.job, [name]), search.parts, nearby).best(1):
            gains[name] = estimate
    return gains
