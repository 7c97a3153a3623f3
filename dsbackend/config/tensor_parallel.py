"""The `tensor_parallel` section."""

from typing import Any

from dsbackend.config.section import Section, honoured, refused, tuning
from dsbackend.config.values import Count, Dtype, Names, Positive

_GROUPS = "The groups follow from `autotp_size`, or from the `mpu` given to `initialize`."
_CUSTOM = "Splitting rules in the config; give the model a `_tp_plan` instead."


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
    tp_overlap_comm: bool = tuning(False, "Tunes DeepSpeed's own tensor-parallel layers.")
    keep_module_on_host: bool = tuning(False, "Tunes where DeepSpeed splits the weights.")
    vocab_parallel_ce_backend: str = tuning("torch", "There is one vocabulary-parallel loss.")
    preset_model: str | None = tuning(None, "The splitting rules come from the model.")
    partition_config: dict[str, Any] | None = refused(None, _CUSTOM)
    injection_policy_tuple: Names | None = refused(None, _CUSTOM)
    vocab_parallel_lm_head: bool | None = honoured(
        None, "Split the output layer along the vocabulary, and leave each rank only its own logits."
    )
    vocab_parallel_embedding: bool = honoured(False, "Split the embedding along the vocabulary, whatever the plan.")
    kernel_inject: bool = refused(False, "DeepSpeed's inference kernels.", aliases=("replace_with_kernel_inject",))

    @property
    def is_on(self) -> bool:
        return self.autotp_size > 1
