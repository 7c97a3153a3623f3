"""Choosing a job's layout: its memory and time on given hardware, from a model without weights.

The model (`models.py`) is run once on a few tokens to count its work (`work.py`), and cut as the engine's transforms
would cut it (`parts.py`). `pricing.py` adds up a layout's layers (`layer_costs.py`), its ZeRO state (`footprint.py`,
`costs.py`) and its pipeline (`pipeline.py`). `search.py` finds the best layouts, and `job.py` writes their configs.
"""
