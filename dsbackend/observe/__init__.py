"""Seeing a run: progress lines, timings, memory, monitors, and counts of collectives and floating-point operations.

The engine tells one `Observer` what happens, and the config decides what comes of it. Nothing here changes a result.
"""

from dsbackend.observe.observer import Observer, StepReport

__all__ = ["Observer", "StepReport"]
