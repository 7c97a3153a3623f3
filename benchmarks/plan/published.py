"""The planner's predictions against runs that others have published.

    python -m benchmarks.plan.published

The constants of each kind of hardware were fitted to the rows of published_runs.csv that say "fit". The others were
held out. The runs used other engines, some with the compiler or FP8. All are priced with the default config.
"""

import csv
import statistics
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks.harness import report
from dsbackend.plan.request import Request
from dsbackend.plan.search import Search


def _shape(family: str, layers: int, hidden: int, heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "vocab_size": vocabulary}
    return {"model_type": family, **sizes, **more}


def _gpt(layers: int, hidden: int, heads: int, vocabulary: int = 50368) -> dict[str, Any]:
    """transformers' own classes for MPT and BLOOM have no fused attention and no plan for a pipeline."""
    options = {"use_parallel_residual": False, "tie_word_embeddings": True}
    return _shape("gpt_neox", layers, hidden, heads, vocabulary, intermediate_size=4 * hidden, **options)


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
MODELS = {
    "Llama 3.1 8B": _shape("llama", 32, 4096, 32, 128256, intermediate_size=14336, num_key_value_heads=8),
    "Llama 3.1 70B": _shape("llama", 80, 8192, 64, 128256, intermediate_size=28672, num_key_value_heads=8),
    "Llama 2 13B": _shape("llama", 40, 5120, 40, 32000, intermediate_size=13824),
    "Qwen3 30B-A3B": _shape("qwen3_moe", 48, 2048, 32, 151936, num_key_value_heads=4, **_EXPERTS),
    "BLOOM 176B": _gpt(70, 14336, 64, 250880),
    "MPT 760M": _gpt(24, 1536, 12),
    "MPT 1B": _gpt(24, 2048, 16),
    "MPT 3B": _gpt(32, 2560, 20),
    "MPT 7B": _gpt(32, 4096, 32),
    "MPT 13B": _gpt(40, 5120, 40),
    "MPT 30B": _gpt(48, 7168, 56),
    "MPT 70B": _gpt(80, 8192, 64),
}


def runs() -> list[dict[str, str]]:
    with Path(__file__).with_name("published_runs.csv").open() as file:
        return list(csv.DictReader(file))


def search_of(run: dict[str, str], model: dict[str, Any] | None = None) -> Search:
    sizes: dict[str, Any] = {key: int(run[key]) for key in ("gpus", "stage", "tp", "pp", "ep", "sequence", "batch")}
    tokens = int(run["micro_batch"]) * sizes["sequence"]
    request = Request(hardware=run["hardware"], tokens=tokens, recompute=run["recompute"], **sizes)
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**model or MODELS[run["model"]]).save_pretrained(folder)
        return request.search(folder)


def error_of(run: dict[str, str]) -> float:
    (estimate,) = search_of(run).best(1, must_fit=False)
    return estimate.tokens_per_second_per_gpu / float(run["tokens_per_second_per_gpu"]) - 1


def main() -> None:
    results = [(run, error_of(run)) for run in runs()]
    shown = ("model", "hardware", "gpus", "tp", "pp", "sequence", "recompute", "tokens_per_second_per_gpu", "use")
    print(report.table([{key: run[key] for key in shown} | {"error": f"{error:+.0%}"} for run, error in results]))
    for use in ("fit", "held out"):
        errors = [abs(error) for run, error in results if run["use"] == use]
        print(f"{use}: {len(errors)} runs, median error {statistics.median(errors):.1%}, largest {max(errors):.1%}")


if __name__ == "__main__":
    main()
