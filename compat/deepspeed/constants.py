"""`deepspeed.constants`."""

TORCH_DISTRIBUTED_DEFAULT_PORT = 29500
