"""What one rank's host does for a 70B Llama at stage 3 as the job grows, by simulation.

    python -m benchmarks.scale

The process group is torch's fake one and the tensors are on the meta device, so only Python and bookkeeping take time.
Kernels do nothing, and host messages are counted but not sent. The manifest is built from all
ranks' layouts by the checkpoint code.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import dsbackend
from benchmarks.harness import report
from benchmarks.harness.contenders import Job
from dsbackend.checkpoint.format import manifest
from dsbackend.checkpoint.format.contents import TRAINED, Array, Checkpoint, File, Piece, SavedTensor
from dsbackend.checkpoint.format.shards import write_items
from dsbackend.distributed.group import Group
from dsbackend.sharding.layout import boxes_of_range

META = torch.device("meta")
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
ROLES = {"weight": "bfloat16", "master": "float32", "exp_avg": "float32", "exp_avg_sq": "float32"}


@contextmanager
def simulated(world: int, counts: Counter[str]) -> Iterator[None]:
    def count_rounds(group: Group) -> list[tuple[int, int]]:
        counts["host messages"] += (group.size - 1).bit_length()
        return []

    def copy_norm(_memory: Any, out: torch.Tensor, _norm: torch.Tensor) -> Any:
        counts["host waits"] += 1
        out.fill_(1.0)
        return mock.Mock()

    def nothing(*_: Any, **__: Any) -> None:
        pass

    stubs = {
        "dsbackend.engine.build.select_device": lambda: META,
        "dsbackend.engine.build.find_layouts": lambda *_: [],  # Meta tensors all have address 0.
        "dsbackend.engine.build.check_parameters": nothing,  # It refuses meta tensors.
        "dsbackend.distributed.control._dissemination_rounds": count_rounds,
        "dsbackend.distributed.control.all_gather_json": lambda group, value, _label: [value] * group.size,
        "dsbackend.distributed.group.listeners": [lambda *_: counts.update(["collectives"])],
        "dsbackend.device.memory.Memory.copy": copy_norm,
        "dsbackend_kernels.reductions.reference.segment_norms": nothing,
        "dsbackend_kernels.adam_step": nothing,
    }
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        for target, stub in stubs.items():
            stack.enter_context(mock.patch(target, stub))
        yield


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The least CPU time, which other processes disturb less than the clock."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def checkpoint_of(engine: Any, world: int) -> Checkpoint:
    names = {param: name for name, param in engine.module.named_parameters()}
    files = [File(Path(f"shard-{rank:05}-0123456789ab.safetensors"), 2**40, 2**16, "0" * 16) for rank in range(world)]
    checkpoint = Checkpoint(Path(), manifest.FORMAT)
    for bucket in engine.runtime.buckets:
        for position, (param, shape) in enumerate(zip(bucket.params, bucket.layout.shapes, strict=True)):
            spans = {rank: bucket.layout.span(position, rank) for rank in bucket.layout.holders(position)}
            held = [(rank, box) for rank, span in spans.items() for box in boxes_of_range(shape, span.start, span.stop)]
            tensor = checkpoint.tensors[names[param]] = SavedTensor(shape, "bfloat16", TRAINED)
            for role, dtype in ROLES.items():
                slots = [(rank, slot) for rank, box in held for slot in write_items(names[param], role, box, dtype)]
                pieces = [Piece(slot.box, files[rank], 2**30, "0" * 16) for rank, slot in slots]
                tensor.arrays[role] = Array(dtype, shape, pieces)
    return checkpoint


def measure(world: int, layers: int, repeats: int) -> dict[str, object]:
    with META:
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **LLAMA_70B)).bfloat16()
    tokens, counts = torch.zeros(1, 128, dtype=torch.long, device=META), Counter[str]()
    # A ready mask, because transformers reads the values of its inputs to make one.
    inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones(1, 1, 128, 128, device=META).bool()}

    def baseline() -> None:
        model(**inputs).loss.backward()
        model.zero_grad()

    def step() -> None:
        counts.clear()
        engine.backward(engine(**inputs).loss)
        engine.step()

    baseline_time = seconds(baseline, repeats + 1)
    with simulated(world, counts):
        config, start = Job("", "dsbackend", stage=3, sections={"log_level": "warning"}).config(), time.process_time()
        engine = dsbackend.initialize(model=model, config=config)[0]
        setup_time, step_time = time.process_time() - start, seconds(step, repeats + 1)
        text = manifest.dumps(checkpoint_of(engine, world))
    return {
        "ranks": world,
        "layers": layers,
        "set-up, s": f"{setup_time:.2f}",
        "model alone, ms": f"{1000 * baseline_time:.0f}",
        "step, ms": f"{1000 * step_time:.0f}",
        **{name: counts[name] for name in ("collectives", "host messages", "host waits")},
        "manifest, MB": f"{len(text) / 1e6:.1f}",
        "parsing it, s": f"{seconds(lambda: manifest.loads(text, Path())):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--worlds", nargs="+", type=int, default=[8, 64, 1024])
    parser.add_argument("--layers", nargs="+", type=int, default=[80], help="the 70B model has 80")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = [measure(world, layers, options.repeats) for layers in options.layers for world in options.worlds]
    print(report.table(rows, text_columns=0))


if __name__ == "__main__":
    main()
