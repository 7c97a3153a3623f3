"""The planner's peak memory against the allocator's count, on two ranks of the stand-in GPU or of a real one.

python -m benchmarks.plan.memory
"""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig

import tests.support.triton_interpreter  # noqa: F401  The update's reference kernel would add its temporaries.
from benchmarks.harness import report
from benchmarks.plan.running import Planned, one_layout, start
from dsbackend.plan.pricing import Estimate
from dsbackend.plan.report import describe
from tests.support.ranks import close_shared_ranks, run_on_gpu

_SIZES = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4, "vocab_size": 1000}
MODELS = {
    "llama": {"intermediate_size": 352, "num_key_value_heads": 2, **_SIZES},
    "mixtral": {"intermediate_size": 128, "num_key_value_heads": 2, "num_local_experts": 4, **_SIZES},
    "gpt_neox": {"intermediate_size": 512, **_SIZES},
}
_JOB: dict[str, Any] = {"gpus": 2, "hardware": "h100", "sequence": 16}
CASES: list[tuple[str, dict[str, Any]]] = [
    *(("llama", {"stage": stage, "samples": 32, "batch": 64}) for stage in range(4)),
    ("llama", {"stage": 1, "samples": 16, "batch": 96}),
    ("llama", {"stage": 3, "samples": 2, "batch": 8}),
    ("llama", {"stage": 2, "samples": 32, "batch": 64, "recompute": "full"}),
    ("llama", {"stage": 3, "samples": 32, "batch": 64, "recompute": "selective"}),
    ("llama", {"tp": 2, "samples": 32, "batch": 32}),
    ("llama", {"sp": 2, "samples": 32, "batch": 32}),
    ("llama", {"pp": 2, "samples": 16, "batch": 64}),
    ("llama", {"pp": 2, "samples": 16, "batch": 64, "schedule": "zero_bubble"}),
    ("llama", {"stage": 3, "samples": 32, "batch": 64, "lora": 8}),
    ("gpt_neox", {"stage": 2, "samples": 32, "batch": 64}),
    ("mixtral", {"ep": 2, "samples": 32, "batch": 64}),
]


@contextmanager
def fused_attention() -> Iterator[None]:
    """The stand-in's attention keeps its scores in fp32. This has it keep only its inputs, as a GPU's kernels do."""
    with pytest.MonkeyPatch.context() as patch:
        if not (torch.version.cuda or torch.version.hip):
            attend = partial(checkpoint, F.scaled_dot_product_attention, use_reentrant=False, preserve_rng_state=False)
            patch.setattr(F, "scaled_dot_product_attention", attend)
        yield


@fused_attention()
def peak(planned: Planned, lora: int | None) -> int:
    def adapt(model: Any) -> Any:
        if not lora:
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))

    gc.collect()
    before = torch.cuda.memory_allocated()
    engine, update = start(planned, adapt)
    update()
    torch.cuda.reset_peak_memory_stats()
    update()
    found = torch.cuda.max_memory_allocated() - before
    engine.destroy()
    return found


def planned_and_counted(name: str, options: dict[str, Any]) -> tuple[Estimate, int]:
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(name, **MODELS[name]).save_pretrained(folder)
        estimate = one_layout(folder, **_JOB | options)
        return estimate, max(run_on_gpu(peak, Planned.of(folder, estimate), options.get("lora")))


def main() -> None:
    rows = []
    for name, options in CASES:
        estimate, counted = planned_and_counted(name, options)
        sizes = {"planned KiB": round(estimate.gpu_bytes / 1024), "counted KiB": counted // 1024}
        layout = describe(estimate.layout) + ", LoRA" * ("lora" in options)
        rows.append({"model": name, "layout": layout, **sizes, "error": f"{estimate.gpu_bytes / counted - 1:+.1%}"})
    close_shared_ranks()
    print(report.table(rows, text_columns=2))


if __name__ == "__main__":
    main()
