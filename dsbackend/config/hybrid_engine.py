"""The `hybrid_engine` section."""

from dsbackend.config.section import Section, honoured, tuning
from dsbackend.config.values import Count

_KERNELS = "Tunes DeepSpeed's inference kernels. The model's own `generate` runs."


class HybridEngine(Section):
    enabled: bool = honoured(False, "At stage 3, gather the weights once around `generate`, and not for each token.")
    pin_parameters: bool = honoured(True, "If false, `generate` gathers a unit at a time, which takes less memory.")
    max_out_tokens: Count = tuning(512, _KERNELS)
    inference_tp_size: Count = tuning(1, _KERNELS)
    release_inference_cache: bool = tuning(False, _KERNELS)
    tp_gather_partition_size: Count = tuning(8, _KERNELS)
    enable_graph_capture: bool = tuning(False, _KERNELS, aliases=("enable_cuda_graph",))
