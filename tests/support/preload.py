"""Imported once by the fork server, so that no rank pays for these imports."""

import gc

import torch
import torch._dynamo  # torch.optim imports it on first use.
import torch.distributed  # noqa: F401

gc.freeze()
