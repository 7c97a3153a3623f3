"""Pipeline parallelism. The public names are in `dsbackend.pipe`.

A model is cut into chunks of consecutive layers, and a stage (one rank of the pipeline) holds one chunk or several.

    schedules, program, checker, timeline   what each stage does, in which order: plain data, and no torch
    topology, specs, partition, module      which layers a stage holds
    packing, links, executor, engine        running a program
"""
