"""The `zero_to_fp32` script, with a `--dtype`."""

from dsbackend.checkpoint.zero_to_fp32 import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
