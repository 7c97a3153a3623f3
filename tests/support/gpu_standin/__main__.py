"""Runs a script or a module on the stand-in, and fails if the checker finds a problem.

python -m tests.support.gpu_standin SCRIPT [ARGUMENTS]
python -m tests.support.gpu_standin -m MODULE [ARGUMENTS]
"""

import os
import runpy
import sys


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support.gpu_standin import activate

    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv:
        sys.exit(__doc__)
    with activate().no_problems():
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
            runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
