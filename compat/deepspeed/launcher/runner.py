"""`dsbackend run` under DeepSpeed's name. The real DeepSpeed's `deepspeed` command also ends up here under the swap."""

import sys
from collections.abc import Sequence

from dsbackend import cli
from dsbackend.launch.variables import ENVIRONMENT_FILE as DEEPSPEED_ENVIRONMENT_NAME

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME", "main"]


def main(args: Sequence[str] | None = None) -> None:
    """Exits if the job fails, and returns if it succeeds."""
    try:
        cli.main(["run", *(sys.argv[1:] if args is None else args)], prog_name="dsbackend")
    except SystemExit as ended:
        if ended.code:
            raise


if __name__ == "__main__":
    main()
