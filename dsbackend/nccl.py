"""The setting that NCCL must have before its first operation. This module does not import torch."""

import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

LAUNCH_ORDER_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"


def order_nccl_launches() -> None:
    """Operations of several communicators can deadlock on a GPU, unless NCCL starts them in the host's order.

    NCCL reads the variable once, at its first launch, which may come long before a second communicator does.
    """
    if not os.environ.get(LAUNCH_ORDER_VARIABLE) and not _is_rocm():  # AMD's library would run them one at a time.
        os.environ[LAUNCH_ORDER_VARIABLE] = "1"


def _is_rocm() -> bool:
    if version := sys.modules.get("torch.version"):
        return bool(version.hip)
    if not ((torch := find_spec("torch")) and torch.origin):
        return False
    return bool(runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("hip"))
