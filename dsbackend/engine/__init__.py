"""The engine: a thin facade over ZeRO, the optimizer, checkpoints and monitors."""
