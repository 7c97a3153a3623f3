"""Activation checkpointing on `torch.utils.checkpoint`. The public names are in `dsbackend.checkpointing`."""
