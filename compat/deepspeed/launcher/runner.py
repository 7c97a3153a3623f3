"""`dsbackend run` under DeepSpeed's name. The import redirect also sends the real `deepspeed` command here."""

import sys
from collections.abc import Sequence

from dsbackend import cli
from dsbackend.launch.variables import ENVIRONMENT_FILE as DEEPSPEED_ENVIRONMENT_NAME

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME", "main"]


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
