"""`dsbackend report` under DeepSpeed's name. The import redirect also sends the real `ds_report` command here."""

import sys

from dsbackend import cli


def cli_main() -> None:
    """Run `dsbackend report` with this process's arguments."""
    cli.main(["report", *sys.argv[1:]], prog_name="dsbackend")


def main() -> None:
    """Print the report, and return."""
    cli.main(["report"], prog_name="dsbackend", standalone_mode=False)


if __name__ == "__main__":
    cli_main()
