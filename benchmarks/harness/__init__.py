"""What the benchmarks share.

arguments   types of command-line arguments
models      the benchmark models and their data
ranks       pinned one-thread ranks
link        a throttled link between the ranks
contenders  a `Job`, and one training step of it on dsbackend, DeepSpeed, FSDP2 or the compute-only baseline
measure     clocks and peak memory, inside a rank
compare     runs jobs side by side
report      tables and charts
"""
