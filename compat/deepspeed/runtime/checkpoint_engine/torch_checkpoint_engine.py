"""`deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine`."""

from dsbackend.helpers.checkpoint_engine import TorchCheckpointEngine

__all__ = ["TorchCheckpointEngine"]
