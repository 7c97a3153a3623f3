"""`dsbackend report` under DeepSpeed's name. The real DeepSpeed's `ds_report` also ends up here under the swap."""

import sys

from dsbackend import cli


def cli_main() -> None:
    cli.main(["report", *sys.argv[1:]], prog_name="dsbackend")


if __name__ == "__main__":
    cli_main()
