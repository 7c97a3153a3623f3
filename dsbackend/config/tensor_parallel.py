"""The `tensor_parallel` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ValidationError, field_validator

from dsbackend.config.section import Section, honoured, refused, tuning
from dsbackend.config.values import AnyCase, Count, Dtype, Names, Positive

_GROUPS = "The groups follow from `autotp_size`, or from the `mpu` given to `initialize`."


class LayerRule(BaseModel, extra="forbid"):
    """One of `partition_config.layer_specs`. A weight with a `shape` is fused, so its output is gathered."""

    patterns: list[re.Pattern[str]]
    partition_type: Annotated[Literal["column", "row", "skip"], AnyCase] = "column"
    gather_output: bool = False
    grad_allreduce: bool = False
    shape: list[Any] | None = None
    partition_dim: int | None = None  # It follows from the type and the layer.
    model_types: list[str] | None = None


class PartitionRules(BaseModel, extra="forbid"):
    layer_specs: list[LayerRule] = []
    use_default_specs: bool = True
    tp_size: int = 1  # DeepSpeed too takes `autotp_size` in its place.


class Tp(Section):
    strict = True

    tp_size: Positive = tuning(1, _GROUPS)
    tp_grain_size: Positive = tuning(1, "Tunes how DeepSpeed splits layers unevenly.")
    mpu: Any = tuning(None, _GROUPS)
    tp_group: Any = tuning(None, _GROUPS)


class TensorParallel(Section):
    strict = True

    autotp_size: Count = honoured(0, "Split linear layers over this many ranks; 0 and 1 turn it off.")
    tp: Tp = tuning(Tp(), _GROUPS, aliases=("tensor_parallel",))
    dtype: Dtype | None = tuning(None, "`fp16` and `bf16` decide the dtype.")
    tp_overlap_comm: bool = honoured(False, "Multiply a parallel layer's tokens in chunks, each while another travels.")
    keep_module_on_host: bool = tuning(False, "Tunes where DeepSpeed splits the weights.")
    vocab_parallel_ce_backend: str = tuning("torch", "There is one vocabulary-parallel loss.")
    preset_model: str | None = tuning(None, "The splitting rules come from the model.")
    partition_config: dict[str, Any] | None = honoured(None, "Which layers to split, ahead of the model's own plan.")
    injection_policy_tuple: Names | None = refused(None, "Splitting rules for inference; see `partition_config`.")
    vocab_parallel_lm_head: bool | None = honoured(
        None, "Split the output layer along the vocabulary, and leave each rank only its own logits."
    )
    vocab_parallel_embedding: bool = honoured(False, "Split the embedding along the vocabulary, whatever the plan.")
    kernel_inject: bool = tuning(False, "See `dsbackend.fused_kernels`.", aliases=("replace_with_kernel_inject",))

    @field_validator("partition_config")
    @classmethod
    def _valid_rules(cls, rules: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            PartitionRules.model_validate(rules or {})
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"At {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        return rules

    @property
    def partition_rules(self) -> PartitionRules:
        return PartitionRules.model_validate(self.partition_config or {})

    @property
    def is_on(self) -> bool:
        return self.autotp_size > 1
