"""Tensor, expert and sequence parallelism."""
