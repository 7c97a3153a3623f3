"""Pipeline parallelism. The public names are in `dsbackend.pipe`, and the engine is in engine/pipeline.py.

A model is cut into chunks of consecutive layers, and a stage (one rank of the pipeline) holds one chunk or several. A
schedule lists each stage's forward and backward actions. A program is that list with the sends and receives put in.

    schedules, program, checker, timeline   what each stage does, in which order: plain data, and no torch
    topology, specs, partition, module      which layers a stage holds
    chunk, ties, repartition, huggingface   those layers, the weights that they share, and where they come from
    feed, packing, links                    data into a stage, and between stages
    executor, backward_weight               running one stage's program
    batch, results                          running a batch on all ranks
"""
