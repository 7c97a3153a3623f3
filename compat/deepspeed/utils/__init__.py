"""`deepspeed.utils`."""

from functools import partial

from deepspeed._submodules import submodule
from dsbackend.utils import *  # noqa: F403

__getattr__ = partial(submodule, __name__)
