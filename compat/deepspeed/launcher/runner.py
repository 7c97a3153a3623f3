"""`dsbackend run` under DeepSpeed's name. The import redirect also sends the real `deepspeed` command here."""

import sys
from collections.abc import Sequence

from dsbackend import cli
from dsbackend.cli.run import DEFAULT_HOSTFILE as DLTS_HOSTFILE
from dsbackend.helpers.hostfile import (
    encode_world_info,
    fetch_hostfile,
    parse_inclusion_exclusion,
    parse_resource_filter,
)
from dsbackend.launch.variables import ENVIRONMENT_FILE as DEEPSPEED_ENVIRONMENT_NAME
from dsbackend.launch.variables import FORWARDED_PREFIXES as EXPORT_ENVS

__all__ = [
    "DEEPSPEED_ENVIRONMENT_NAME",
    "DLTS_HOSTFILE",
    "EXPORT_ENVS",
    "encode_world_info",
    "fetch_hostfile",
    "main",
    "parse_inclusion_exclusion",
    "parse_resource_filter",
]


def main(args: Sequence[str] | None = None) -> None:
    """Run a job. This exits the process if the job fails, and returns if it succeeds.

    Args:
        args: The launcher's flags, the script and its arguments. The default is this process's arguments.
    """
    try:
        cli.main(["run", *(sys.argv[1:] if args is None else args)], prog_name="dsbackend")
    except SystemExit as ended:
        if ended.code:
            raise


if __name__ == "__main__":
    main()
