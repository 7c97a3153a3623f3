"""Automatic tensor parallelism: `tensor_parallel.autotp_size` and `tp_model_init`."""
