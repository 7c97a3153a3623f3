"""Transforms of a model's repeated blocks: recomputing them, and compiling them."""
