"""`deepspeed.runtime.activation_checkpointing`."""

from functools import partial

from deepspeed._submodules import submodule

__getattr__ = partial(submodule, __name__)
