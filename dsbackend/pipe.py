"""`dsbackend.pipe`: the public names of pipeline parallelism."""

from dsbackend.parallel.pipeline.feed import DataExhausted
from dsbackend.parallel.pipeline.huggingface import from_causal_lm
from dsbackend.parallel.pipeline.module import DualPipeVModule, PipelineModule
from dsbackend.parallel.pipeline.specs import LayerSpec, TiedLayerSpec
from dsbackend.parallel.pipeline.topology import (
    PipeDataParallelTopology,
    PipelineParallelGrid,
    PipeModelDataParallelTopology,
    ProcessTopology,
)

__all__ = [
    "DataExhausted",
    "DualPipeVModule",
    "LayerSpec",
    "PipeDataParallelTopology",
    "PipeModelDataParallelTopology",
    "PipelineModule",
    "PipelineParallelGrid",
    "ProcessTopology",
    "TiedLayerSpec",
    "from_causal_lm",
]
