"""`dsbackend.pipe`: the public names of pipeline parallelism."""

from dsbackend.pipeline.feed import DataExhausted
from dsbackend.pipeline.huggingface import from_causal_lm
from dsbackend.pipeline.module import DualPipeVModule, PipelineModule
from dsbackend.pipeline.specs import LayerSpec, TiedLayerSpec
from dsbackend.pipeline.topology import (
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
