"""Time and peak memory of `dsbackend checkpoint`, on weights of one size and on ten times as much.

    python -m benchmarks.checkpoint_tool

The largest tensor is the same in both, GPT-2's embedding, so a tool that streams needs the same memory for both.
Times include start-up and the fsync of the output.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from math import prod
from pathlib import Path

import numpy as np

from dsbackend.checkpoint.format.shards import SafetensorsWriter

DSBACKEND = [sys.executable, "-m", "dsbackend", "checkpoint"]
EMBEDDING, MATRIX, MATRICES = (50257, 768), (3072, 768), 36  # 124M parameters.

# A child inherits the peak memory of the process that forks it, so a small one is put in between.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def measure_command(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident bytes."""
    os.sync()
    ended = subprocess.run([sys.executable, "-c", _MEASURE, *command], capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(f"{command} failed:\n{ended.stderr}")
    seconds, peak = map(float, ended.stdout.split())
    return seconds, peak


def write_weights(path: Path, copies: int) -> list[str]:
    """Returns their names."""
    shapes = {f"{copy}.embedding": EMBEDDING for copy in range(copies)}
    shapes |= {f"{copy}.{index}.weight": MATRIX for copy in range(copies) for index in range(MATRICES)}
    values = np.random.default_rng(0).random(prod(EMBEDDING), np.float32)
    writer = SafetensorsWriter(path, {name: ("float32", shape) for name, shape in shapes.items()}, {})
    for name, shape in shapes.items():
        writer.write(name, values[: prod(shape)].view(np.uint8).data)
    writer.close()
    return list(shapes)


def measure_all(folder: Path, copies: int) -> dict[str, tuple[float, float]]:
    weights, ours, theirs, out = (str(folder / name) for name in ("model.safetensors", "ours", "theirs", "out"))
    groups = folder / "groups.json"  # Plain weights do not record the order that DeepSpeed needs.
    groups.write_text(json.dumps([write_weights(Path(weights), copies)]))
    figures = {"split": measure_command([*DSBACKEND, "split", weights, ours, "--world-size", "2"])}
    os.remove(weights)
    figures["inspect"] = measure_command([*DSBACKEND, "inspect", ours])
    figures["verify"] = measure_command([*DSBACKEND, "verify", ours])
    figures["merge"] = measure_command([*DSBACKEND, "merge", ours, out])
    shutil.rmtree(out)
    layout = ["--world-size", "2", "--stage", "3", "--groups", str(groups)]
    figures["export"] = measure_command([*DSBACKEND, "export", ours, theirs, *layout])
    shutil.rmtree(ours)
    figures["inspect DeepSpeed's"] = measure_command([*DSBACKEND, "inspect", theirs])
    figures["import"] = measure_command([*DSBACKEND, "import", theirs, out])
    return figures


def main() -> None:
    from benchmarks.harness import report

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="a folder with 10 GB free (default: the temporary one)")
    options = parser.parse_args()
    rows: dict[str, dict[str, object]] = {}
    for copies in (1, 10):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            size = f"{copies * 4 * (prod(EMBEDDING) + MATRICES * prod(MATRIX)) / 1e9:.1f} GB"
            for command, (seconds, peak) in measure_all(Path(folder), copies).items():
                figures = {f"{size}, s": f"{seconds:.2f}", f"{size}, MB": round(peak / 1e6)}
                rows[command] = rows.get(command, {"command": command}) | figures
    print(f"{report.hardware('cpu')}; the largest tensor has {4 * prod(EMBEDDING) / 1e6:.0f} MB\n")
    print(report.table(list(rows.values())))


if __name__ == "__main__":
    main()
