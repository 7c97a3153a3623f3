"""`deepspeed.checkpoint.ds_to_universal`."""

from dsbackend.helpers.universal import main, parse_arguments

__all__ = ["main", "parse_arguments"]

if __name__ == "__main__":
    main(parse_arguments())
