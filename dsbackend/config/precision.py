"""The sections that choose dtypes: `fp16`, `bf16`, `torch_autocast` and `data_types`."""

from typing import Any, Literal

from pydantic import field_validator

from dsbackend.config.section import Section, honoured, tuning
from dsbackend.config.values import AUTO, Amount, Count, Dtype, Exponent, Integer, Names, is_auto


class Fp16(Section):
    strict = True

    enabled: bool = honoured(False, "Train with float16 weights and a scaled loss.")
    auto_cast: bool = honoured(False, "Cast the model's floating-point inputs to float16.")
    loss_scale: Amount = honoured(0.0, "A fixed loss scale, or 0 for a dynamic one.")
    initial_scale_power: Exponent = honoured(16, "The dynamic scale starts at 2 to this power.")
    loss_scale_window: Integer = honoured(1000, "Steps without overflow after which the dynamic scale doubles.")
    hysteresis: Count = honoured(2, "Overflows that it takes to halve the dynamic scale.")
    consecutive_hysteresis: bool = honoured(False, "Count only overflows in a row towards `hysteresis`.")
    min_loss_scale: Amount = honoured(1.0, "The dynamic scale never falls below this.")
    fp16_master_weights_and_grads: bool = honoured(False, "Keep master weights and gradients in float16.")


class Bf16(Section):
    strict = True

    enabled: bool = honoured(False, "Train with bfloat16 weights.")
    check_grad_overflow: bool = tuning(True, "A step whose gradients are not finite is always skipped.")
    bf16_master_weights_and_grads: bool = honoured(False, "Keep master weights and gradients in bfloat16.")
    bf16_optimizer_states: bool = honoured(
        False, "Keep optimizer state in bfloat16. Needs `bf16_master_weights_and_grads`."
    )
    immediate_grad_update: bool = tuning(False, "Gradients always move to their buffer as they arrive.")


class TorchAutocast(Section):
    enabled: bool = honoured(False, "Run the forward pass under `torch.autocast`.")
    dtype: Dtype | None = honoured(None, "The dtype to autocast to; torch's default for the device if absent.")
    lower_precision_safe_modules: Names | None = tuning(
        None, "`communication_data_type` alone decides the dtype of reductions."
    )


class DataTypes(Section):
    grad_accum_dtype: Dtype | None = honoured(None, "The dtype in which gradients accumulate; float32 if absent.")
    param_dtype: Dtype | None = honoured(None, "Checked against `fp16` and `bf16`, which set the weights' dtype.")
    buffer_dtype: Dtype | None = honoured(None, "Cast floating-point buffers to this; they keep their dtype if absent.")
    keep_in_fp32_modules: Literal["auto"] | list[str] = honoured(
        AUTO,
        'Names of modules that stay in float32; "auto" takes the lists that the model declares.',
        auto_is_value=True,
    )

    @field_validator("keep_in_fp32_modules", mode="before")
    @classmethod
    def _auto_or_names(cls, value: Any) -> Any:
        if is_auto(value) or (isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)):
            return value
        raise ValueError('It should be "auto" or a list of module names')
