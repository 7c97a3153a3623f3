"""What fits: memory and traffic per rank, from shapes alone.

models.py makes a model on the meta device, parallelism.py cuts it to one rank's part, costs.py prices that under a
config with the engine's own buckets (`plan/footprint.py`), and choices.py tries the stages and offloads.
"""
