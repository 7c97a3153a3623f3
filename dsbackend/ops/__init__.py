"""DeepSpeed's `ops` names, for programs that `import dsbackend as deepspeed`."""

from dsbackend.ops import adagrad, adam, lamb, lion

__all__ = ["adagrad", "adam", "lamb", "lion"]
