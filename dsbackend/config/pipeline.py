"""The `pipeline` section. It creates no pipeline: passing a `PipelineModule` to `initialize` does."""

from dsbackend.config.section import Section, honoured, tuning
from dsbackend.config.values import Count

_WHOLE = "Tensors travel whole between stages."


class Pipeline(Section):
    activation_checkpoint_interval: Count = honoured(0, "Recompute layers in runs of this many; 0 turns it off.")
    use_reentrant: bool = honoured(True, "Use reentrant activation checkpointing.")
    pipe_partitioned: bool = tuning(True, _WHOLE)
    grad_partitioned: bool = tuning(True, _WHOLE)
    stages: Count | str = tuning(
        "auto", "Never read by DeepSpeed either; pass `num_stages` to `PipelineModule`.", auto_is_value=True
    )
    partition: str = tuning("best", "Never read by DeepSpeed either; pass `partition_method` to `PipelineModule`.")
    seed_layers: bool = tuning(False, "Never read by DeepSpeed either; pass `seed_layers` to `PipelineModule`.")
