"""Runs the tests of released training frameworks, each in an environment of its own: `make test-frameworks`.

An environment holds the packages of one file in tests/frameworks/requirements, and takes the rest, torch among them,
from .venv. It is kept in .venvs/ for the next run. Other arguments go to pytest.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from tools.environment import OTHER_ENVIRONMENTS, ROOT, Environment, say
from tools.setup_venv import VENV

TESTS = ROOT / "tests" / "frameworks"
# Each environment, with the file of tests that runs in it.
STACKS = {
    "transformers-4.46": "test_old_trainer.py",
    "transformers-4.51": "test_old_trainer.py",
    "llama-factory": "test_llama_factory.py",
    "llama-factory-ppo": "test_llama_factory_ppo.py",
    "ms-swift": "test_ms_swift.py",
    "openrlhf": "test_openrlhf.py",
    "axolotl": "test_axolotl.py",
    "sentence-transformers": "test_sentence_transformers.py",
}


def prepare(stack: str) -> Environment:
    environment = Environment(OTHER_ENVIRONMENTS / stack)
    requirements = TESTS / "requirements" / f"{stack}.txt"
    record = environment.folder / "installed.txt"
    if record.exists() and record.read_text() == requirements.read_text():
        return environment
    environment.create(with_pip=False)
    environment.borrow("development", [Path(VENV.ask("import sysconfig; print(sysconfig.get_path('purelib'))"))])
    say(f"Installing {stack}")
    # The frameworks also ask for GPU kernels, web servers and cloud clients, which training on a CPU never imports.
    environment.pip_install("--no-deps", "--no-compile", "--requirement", str(requirements))
    record.write_text(requirements.read_text())
    return environment


def passes(stack: str, pytest_arguments: list[str]) -> bool:
    environment = prepare(stack)
    print(f"Testing {stack}", flush=True)
    command = [str(environment.python), "-m", "pytest", "--quiet", str(TESTS / STACKS[stack]), *pytest_arguments]
    # A package in .venv may declare a plugin that the release which hides it lacks.
    variables = environment.variables() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=ROOT, env=variables).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stack", nargs="+", choices=STACKS, default=list(STACKS), help="default: all")
    options, pytest_arguments = parser.parse_known_args()
    if failed := [stack for stack in options.stack if not passes(stack, pytest_arguments)]:
        sys.exit(f"Tests failed for {', '.join(failed)}.")


if __name__ == "__main__":
    main()
