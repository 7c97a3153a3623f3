"""The `activation_checkpointing` section. It checkpoints nothing itself: it configures `checkpointing.checkpoint`."""

from dsbackend.config.section import Section, honoured, tuning
from dsbackend.config.values import Count

_ALLOCATOR = "Saved activations come from torch's allocator."
_CONFIGURE = "It takes a call of `checkpointing.configure` with the config."


class ActivationCheckpointing(Section):
    partition_activations: bool = honoured(False, f"Split saved activations over tensor-parallel ranks. {_CONFIGURE}")
    cpu_checkpointing: bool = honoured(False, f"Keep saved activations in host memory. {_CONFIGURE}")
    contiguous_memory_optimization: bool = tuning(False, _ALLOCATOR)
    number_checkpoints: Count | None = tuning(None, _ALLOCATOR)
    synchronize_checkpoint_boundary: bool = tuning(False, "Checkpoints never wait for the device.")
    profile: bool = tuning(False, "Checkpoints are not timed one by one; see `wall_clock_breakdown`.")
