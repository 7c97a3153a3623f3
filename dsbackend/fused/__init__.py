"""Puts the fused kernels into a model, in place.

Candidates are found by what the source of a module's `forward` computes and not by its name, so the many copies of
Llama's layers are all found. The source file may differ from the code that is running, so a candidate is accepted only
after it has matched that code on a small input. A module keeps its class, its children and its parameters.
"""

from dsbackend.fused.transform import KERNELS, apply_fused_kernels

__all__ = ["KERNELS", "apply_fused_kernels"]
