"""`deepspeed.runtime.zero.offload_states`."""

from dsbackend.helpers.state_devices import get_state_devices

__all__ = ["get_state_devices"]
