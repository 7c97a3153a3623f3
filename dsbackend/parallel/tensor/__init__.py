"""Tensor parallelism: layers for hand-written models, and the automatic splitting of others."""
