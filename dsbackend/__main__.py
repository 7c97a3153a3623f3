"""`python -m dsbackend` is the `dsbackend` command."""

from dsbackend.cli import main

if __name__ == "__main__":
    main(prog_name="dsbackend")
