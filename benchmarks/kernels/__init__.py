"""One kernel at a time, beside its peers. Each module runs as `python -m benchmarks.kernels.NAME`."""
