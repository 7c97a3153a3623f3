"""What a job calls besides its training step, at stage 3 beside DeepSpeed: `python -m benchmarks.interfaces`.

The models are a small and a large one that nothing was tuned for. The two engines take turns in each call, and a figure
is the median of the repeats on the slower rank.
"""

import argparse
import compileall
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import report
from benchmarks.harness.arguments import positive
from benchmarks.harness.contenders import Job
from benchmarks.harness.measure import timed
from benchmarks.harness.models import Model
from benchmarks.harness.ranks import DEADLINE, current_device, default_device, pinned_ranks

LIBRARIES = ["dsbackend", "deepspeed"]
NEW_TOKENS = 8
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "pad_token_id": None}
MODELS = {
    "Qwen3, 7M": Model(
        "qwen3",
        {"num_hidden_layers": 6, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 4000, **_HEADS},
        64,
        1,
    ),
    "Gemma 2, 100M": Model(
        "gemma2",
        {"num_hidden_layers": 10, "hidden_size": 768, "intermediate_size": 3072, "vocab_size": 24000, **_HEADS},
        64,
        1,
    ),
}


class Calls:
    """A rank's engine. Each method is one row."""

    def __init__(self, library: str, model: Model, folder: Path) -> None:
        self._library, self._model, self._folder = importlib.import_module(library), model, folder
        self._batch = model.batch(0, dist.get_rank(), current_device())
        self._config = Job("", library, 3, zero={"stage3_gather_16bit_weights_on_model_save": True}).config()

    def start_up(self) -> None:
        """To the end of the first step, in which DeepSpeed allocates the optimizer's state."""
        with self._library.zero.Init(config_dict_or_path=self._config):
            module = self._model.build()
        self._engine, *_ = self._library.initialize(
            model=module, model_parameters=module.parameters(), config=self._config
        )
        self.step()

    def step(self) -> None:
        self._engine.train()
        self._engine.backward(self._engine(**self._batch).loss)
        self._engine.step()

    @torch.no_grad()
    def evaluate(self) -> None:
        self._engine.eval()
        self._engine(**self._batch)

    def generate(self) -> None:
        self._engine.eval()
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        self._engine.module.generate(self._batch["input_ids"], use_cache=True, synced_gpus=True, **lengths)

    def save_checkpoint(self) -> None:
        self._engine.save_checkpoint(self._folder)

    def load_checkpoint(self) -> None:
        self._engine.load_checkpoint(self._folder)

    def save_16bit_model(self) -> None:
        self._engine.save_16bit_model(self._folder)


# In the order of a job, so that each evaluation follows an update, as it would there.
REPEATED = [
    Calls.step,
    Calls.evaluate,
    Calls.step,
    Calls.generate,
    Calls.save_checkpoint,
    Calls.load_checkpoint,
    Calls.save_16bit_model,
]

_calls: Calls


def prepare(library: str, model: Model, folder: Path) -> None:
    global _calls
    _calls = Calls(library, model, folder)


def time_call(call: Callable[[Calls], None]) -> float:
    return timed(lambda: call(_calls))


def write_bytecode() -> None:
    """pip does this for an installed package, but not for a checkout, which may then be compiled in every run."""
    for package in (*LIBRARIES, "dsbackend_kernels"):
        spec = find_spec(package)
        assert spec and spec.origin, f"{package} is not installed."
        compileall.compile_dir(Path(spec.origin).parent, quiet=2)


def time_import(library: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", f"from {library} import initialize"], check=True, capture_output=True)
    return time.perf_counter() - start


def row_of(model: str, call: str, seconds: dict[str, list[float]]) -> dict[str, object]:
    ours, theirs = (statistics.median(seconds[library]) for library in LIBRARIES)
    times = {"dsbackend, ms": f"{ours * 1e3:.0f}", "DeepSpeed, ms": f"{theirs * 1e3:.0f}"}
    return {"model": model, "call": call, **times, "faster by": f"{theirs / ours:.2f}x"}


def time_model(name: str, device: str, repeats: int) -> list[dict[str, object]]:
    seconds: dict[str, dict[str, list[float]]] = {}
    with ExitStack() as stack:
        ranks = {library: stack.enter_context(pinned_ranks(2, device)) for library in LIBRARIES}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for library in LIBRARIES:
            ranks[library].run(prepare, library, MODELS[name], folder / library)
        for call in [Calls.start_up, *REPEATED * repeats]:
            for library in LIBRARIES:
                times = seconds.setdefault(call.__name__, {}).setdefault(library, [])
                times.append(max(ranks[library].run(time_call, call, deadline=DEADLINE)))
    return [row_of(name, call, times) for call, times in seconds.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()
    write_bytecode()
    turns = [{library: time_import(library) for library in LIBRARIES} for _ in range(options.repeats)]
    rows = [row_of("", "import", {library: [turn[library] for turn in turns] for library in LIBRARIES})]
    for name in MODELS:
        rows += time_model(name, options.device, options.repeats)
    print(f"{report.hardware(options.device)}\n\n{report.table(rows, text_columns=2)}")


if __name__ == "__main__":
    main()
