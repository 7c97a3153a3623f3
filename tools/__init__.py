"""What the Makefile runs. The modules that prepare an environment need only the standard library."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036 - it runs before anything has checked
    sys.exit(f"dsbackend needs Python 3.10 or newer, and {sys.executable} is older. Try: make PYTHON=python3.12")
