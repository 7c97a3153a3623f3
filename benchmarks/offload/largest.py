"""On one GPU: the largest Llama that trains with each kind of offload, and its tokens per second, beside DeepSpeed.

    python -m benchmarks.offload.largest --nvme-path /local_nvme

Each size runs in a process of its own. Sizes whose state could not fit in the host's memory are not tried, so that the
machine is never driven into swapping or its out-of-memory killer.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import Any

import psutil

from benchmarks.harness import measure, report
from benchmarks.harness.contenders import Job
from benchmarks.harness.measure import MIB
from benchmarks.harness.models import Model
from benchmarks.harness.ranks import DEADLINE, current_device, default_device, pinned_ranks
from tests.support.ranks import RankError

# Offload: (the optimizer's place, the weights' place, the host's bytes per parameter with a margin).
OFFLOADS = {
    "none": ("none", "none", 0),
    "optimizer on the host": ("cpu", "none", 20),
    "all on the host": ("cpu", "cpu", 22),
    "all on disk": ("nvme", "nvme", 0),
}


def llama_of(billions: float, tokens: int) -> Model:
    hidden = max(round((billions * 1e9 * 128 / 12) ** (1 / 3) / 128), 1) * 128
    sizes = {"hidden_size": hidden, "intermediate_size": hidden // 3 * 8, "num_attention_heads": hidden // 128}
    return Model("llama", {**sizes, "num_hidden_layers": hidden // 128, "vocab_size": 32000}, tokens, steps=3)


def train(contender: str, model: Model, config: dict[str, Any]) -> dict[str, object]:
    if contender == "dsbackend":
        import dsbackend

        dsbackend.install()
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    _keeps_zero_init_on = HfDeepSpeedConfig(config)
    module = model.build()
    module.gradient_checkpointing_enable()
    engine, *_ = deepspeed.initialize(model=module, model_parameters=module.parameters(), config=config)

    def step(index: int) -> None:
        engine.backward(engine(**model.batch(index, 0, current_device())).loss)
        engine.step()

    seconds = [measure.timed(partial(step, index)) for index in range(model.steps + 1)][1:]
    return {
        "billions": f"{sum(param.ds_numel for param in module.parameters()) / 1e9:.2f}",
        "tokens/s": f"{model.tokens / statistics.median(seconds):.0f}",
        "device MiB": measure.peak_memory() // MIB,
        "host MiB": measure.peak_host_memory() // MIB,
    }


def climb(contender: str, offload: str, options: argparse.Namespace) -> list[dict[str, object]]:
    """A row for each size that trains, and one that says what stopped the next."""
    state, weights, host_bytes = OFFLOADS[offload]
    places = {"offload_optimizer": state, "offload_param": weights}
    zero = {key: {"device": place, "nvme_path": options.nvme_path} for key, place in places.items()}
    config, rows = Job("", contender, 3, zero=zero).config(), []
    label = {"offload": offload, "contender": contender}
    for billions in sorted(options.billions):
        if billions * 1e9 * host_bytes > psutil.virtual_memory().available:
            return [*rows, {**label, "billions": billions, "stopped by": "the host's memory (not tried)"}]
        with pinned_ranks(1, options.device) as ranks:
            try:
                (figures,) = ranks.run(train, contender, llama_of(billions, options.tokens), config, deadline=DEADLINE)
            except RankError as error:
                return [*rows, {**label, "billions": billions, "stopped by": str(error).strip().splitlines()[-1][:60]}]
        rows.append(label | figures)
        print(*rows[-1].values(), file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--billions", nargs="+", type=float, default=[1, 2, 3, 4, 5, 7, 10, 13, 20, 30, 50, 70])
    parser.add_argument(
        "--contenders", nargs="+", choices=["dsbackend", "deepspeed"], default=["dsbackend", "deepspeed"]
    )
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--nvme-path", help="a folder on a fast disk; without it, disk offload is left out")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    options = parser.parse_args()
    if options.device == "cpu" and max(options.billions) * 20e9 > psutil.virtual_memory().available:
        parser.error("This is for a GPU. To try it on a CPU, give small sizes: --billions 0.01 --tokens 16")
    offloads = [name for name, (state, *_) in OFFLOADS.items() if state != "nvme" or options.nvme_path]
    rows = [row for offload in offloads for name in options.contenders for row in climb(name, offload, options)]
    print(
        f"Stage 3, bf16, AdamW, {options.tokens} tokens; {report.hardware(options.device)}\n\n{report.table(rows, 2)}"
    )


if __name__ == "__main__":
    main()
