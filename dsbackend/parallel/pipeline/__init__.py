"""Pipeline parallelism. The public names are in `dsbackend.pipe`.

A model is cut into chunks of consecutive layers, and a stage (one rank of the pipeline) holds one chunk or several.

    schedules, program, checker, timeline   what each stage does, in which order: plain data, and no torch
    topology, specs, partition, module      which layers a stage holds
    chunk, ties, recut, huggingface         those layers, the weights that they share, and where they come from
    feed, packing, links                    data into a stage, and between stages
    executor, weight_half                   running one stage's program
    engine, batch, results                  running a batch on all ranks
"""
