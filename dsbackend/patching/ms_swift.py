"""What we know of ms-swift."""


def is_host_copy(state_name: object) -> bool:
    """While it generates, ms-swift moves the optimizer's state to the host, under keys that it adds to that state."""
    return isinstance(state_name, str) and state_name.endswith("_offload_buffer")
