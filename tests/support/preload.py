"""Imported once by the fork server, so that no rank pays for these imports."""

import atexit
import gc

import torch
import torch._dynamo  # torch.optim imports it on first use.
import torch.distributed  # noqa: F401

import dsbackend.engine.initialize  # noqa: F401

gc.freeze()
atexit.register(gc.unfreeze)  # Or Triton, which torch imports, reports every frozen object as a leak.
