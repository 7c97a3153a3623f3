"""DeepSpeed's module paths, served by dsbackend. Names load on first use, so this import is quick."""

import sys
from typing import Any

import dsbackend
from deepspeed._submodules import Finder, submodule
from dsbackend.helpers.trainer_hook import watch_for_trainer
from dsbackend.version import DEEPSPEED_VERSION

__dsbackend__ = dsbackend.__version__
__version__ = version = DEEPSPEED_VERSION
__version_major__, __version_minor__, __version_patch__ = map(int, DEEPSPEED_VERSION.split("."))
__git_hash__ = __git_branch__ = git_hash = git_branch = "unknown"

sys.meta_path.insert(0, Finder)
watch_for_trainer()


def __getattr__(name: str) -> Any:
    try:
        return submodule(__name__, name)
    except AttributeError:
        if name == "install" or name not in dsbackend.__all__:
            raise
    globals()[name] = getattr(dsbackend, name)
    return globals()[name]
