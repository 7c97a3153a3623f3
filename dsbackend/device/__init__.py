"""The device that this rank computes on, and the memory of that device and of its host."""
