"""`deepspeed.runtime.zero`."""

from functools import partial

from deepspeed._submodules import submodule
from dsbackend.zero import *  # noqa: F403

__getattr__ = partial(submodule, __name__)
