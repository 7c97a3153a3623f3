"""`deepspeed.zero`, which is DeepSpeed's short name for `deepspeed.runtime.zero`."""

from functools import partial

from deepspeed._submodules import submodule
from deepspeed.runtime.zero import *  # noqa: F403

__getattr__ = partial(submodule, "deepspeed.runtime.zero")
