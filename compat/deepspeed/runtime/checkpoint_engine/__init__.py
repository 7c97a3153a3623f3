"""`deepspeed.runtime.checkpoint_engine`."""
