"""The environment variables that a job takes along: those in `.deepspeed_env`, and some of the launching shell's."""

import os
import re
from pathlib import Path

from dsbackend.errors import ConfigError
from dsbackend.launch.resources import read_lines
from dsbackend.log import logger

ENVIRONMENT_FILE = os.environ.get("DS_ENV_FILE", ".deepspeed_env")

# A list, because programs that start the launcher add to it under the name `EXPORT_ENVS`.
FORWARDED_PREFIXES = [
    "NCCL",
    "TORCH_NCCL",
    "GLOO",
    "TRITON_",
    "UCX",
    "MV2",
    "PYTHON",
    "MLFLOW",
    "DS_",
    "DEEPSPEED_",
    "DSBACKEND_",
]
_ASSIGNMENT = re.compile(r"(?:export\s+)?(?P<name>[^\s=\0]+)\s*=\s*(?P<value>[^\0]*)")


def from_files() -> dict[str, str]:
    """The home folder's file, then the working folder's. Later lines win."""
    variables = {}
    for path in dict.fromkeys([Path.home() / ENVIRONMENT_FILE, Path.cwd() / ENVIRONMENT_FILE]):
        if path.is_file():
            logger.info("Reading variables from %s", path)
            variables.update(read_environment_file(path))
    return variables


def read_environment_file(path: Path) -> dict[str, str]:
    """`$NAME` is expanded, except in single quotes. No shell reads a value, so nothing in one is ever run."""
    variables = {}
    for number, line in read_lines(path):
        if not (match := _ASSIGNMENT.fullmatch(line)):
            # The line is not shown, because it may hold a secret.
            raise ConfigError(f"{path}, line {number}, is not of the form NAME=value.")
        quoted = re.fullmatch(r"""(['"])(.*)\1""", match["value"])
        quote, value = quoted.groups() if quoted else ("", match["value"])
        variables[match["name"]] = value if quote == "'" else os.path.expandvars(value)
    return variables


def for_other_machines() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith(tuple(FORWARDED_PREFIXES))}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    return {**variables, **from_files()}
