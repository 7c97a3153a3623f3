"""Runs a selection of the tests on the oldest and the newest torch that are supported: `make test-versions`.

Each release gets an environment in .venvs/, which is kept for the next run. Other arguments go to pytest.
"""

import argparse
import subprocess
import sys

from tools.environment import OTHER_ENVIRONMENTS, ROOT, Environment, dependencies, oldest_torch

NEWEST_TORCH = "2.14.1"
PACKAGES = ["setuptools", "pytest", "hypothesis", "triton", "transformers", "accelerate", "ninja", "deepspeed"]

# One variant of each of these runs. They reach the parts that use torch's private or recent names.
SELECTION = [
    "tests/tools/test_versions.py",
    "tests/test_torch_private.py",
    "tests/distributed/test_backends.py",
    "tests/zero",
    "--ignore-glob=*/test_four_bit_*",  # Their libraries are each built for one release of torch.
    "tests/blocks/test_compilation.py",
    "--deselect=tests/blocks/test_compilation.py::test_everything_together_trains_like_fp32",  # It needs torchao.
    "tests/engine/test_parity.py",
    "tests/engine/test_stepping.py",
    "tests/engine/test_out_of_memory.py",
    "tests/optim/test_optimizer_rules.py",
    "tests/offload/test_offloaded_training.py",
    "tests/checkpoint/job/test_resume.py",
    "tests/activation_checkpointing",
    "tests/parallel/pipeline/test_training.py",
    "tests/parallel/test_parity.py",
    "tests/fused/test_engine.py",
    "tests/kernels/test_layer_kernels.py",
    "tests/kernels/test_loss_kernels.py",
    "tests/kernels/test_triton_compiles.py",
    "tests/observe/test_flops.py",
    "tests/integrations/test_trainer.py::test_train_evaluate_save_and_resume",
    "tests/launch/test_run.py::test_ranks_get_their_place_their_arguments_and_the_redirect",
    "tests/launch/test_run.py::test_a_port_that_is_taken_is_named",
]


def prepare(version: str) -> Environment:
    environment = Environment(OTHER_ENVIRONMENTS / f"torch-{version}")
    if not environment.python.exists():
        environment.create()
    environment.install_packages("versions", [*dependencies(), *PACKAGES], version)
    environment.use_checkout()
    return environment


def passes(version: str, pytest_arguments: list[str]) -> bool:
    environment = prepare(version)
    print(f"Testing on torch {environment.version_of('torch')}", flush=True)
    command = [str(environment.python), "-m", "pytest", "--quiet", "-p", "tools.pytest_selection"]
    command += ["--variants=1", "--no-standin", *SELECTION, *pytest_arguments]
    return subprocess.run(command, cwd=ROOT, env=environment.variables()).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--torch", nargs="+", default=[oldest_torch(), NEWEST_TORCH], help="default: %(default)s")
    options, pytest_arguments = parser.parse_known_args()
    if failed := [version for version in options.torch if not passes(version, pytest_arguments)]:
        sys.exit(f"Tests failed on torch {' and '.join(failed)}.")


if __name__ == "__main__":
    main()
