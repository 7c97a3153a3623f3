"""Helpers for saving a state dict."""

from dsbackend.checkpoint.format.tensors import clone_tensors_for_torch_save

__all__ = ["clone_tensors_for_torch_save"]
