"""Talking to other ranks: process groups, the mesh, collectives on tensors, and agreement on the host."""
