"""Imported once by the fork server, so that no rank pays for these imports."""

import atexit
import gc

import torch
import torch._dynamo  # torch.optim imports it on first use.
import torch.distributed  # noqa: F401

import dsbackend.engine.initialize
import dsbackend.engine.pipeline  # noqa: F401
from dsbackend.transforms import TRANSFORMS, Lazy

for transform in TRANSFORMS:
    if isinstance(transform, Lazy):
        transform.load()

gc.freeze()
atexit.register(gc.unfreeze)  # Or Triton, which torch imports, reports every frozen object as a leak.
