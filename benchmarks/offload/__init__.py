"""Benchmarks of offload and of the planner."""
