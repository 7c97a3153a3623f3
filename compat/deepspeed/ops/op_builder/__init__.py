"""`deepspeed.ops.op_builder`."""

from types import SimpleNamespace

from deepspeed.ops.op_builder.builder import OpBuilder
from dsbackend._torch_private import flatten_dense_tensors, unflatten_dense_tensors


class CPUAdamBuilder(OpBuilder):
    NAME, PROVIDED_BY = "cpu_adam", "deepspeed.ops.adam.DeepSpeedCPUAdam"


class FusedAdamBuilder(OpBuilder):
    NAME, PROVIDED_BY = "fused_adam", "deepspeed.ops.adam.FusedAdam"


class CPUAdagradBuilder(OpBuilder):
    NAME, PROVIDED_BY = "cpu_adagrad", "deepspeed.ops.adagrad.DeepSpeedCPUAdagrad"


class CPULionBuilder(OpBuilder):
    NAME, PROVIDED_BY = "cpu_lion", "deepspeed.ops.lion.DeepSpeedCPULion"


class FusedLionBuilder(OpBuilder):
    NAME, PROVIDED_BY = "fused_lion", "deepspeed.ops.lion.FusedLion"


class FusedLambBuilder(OpBuilder):
    NAME, PROVIDED_BY = "fused_lamb", "deepspeed.ops.lamb.FusedLamb"


class TransformerBuilder(OpBuilder):
    NAME, PROVIDED_BY = "transformer", "deepspeed.DeepSpeedTransformerLayer"


class StochasticTransformerBuilder(OpBuilder):
    NAME, PROVIDED_BY = "stochastic_transformer", "deepspeed.DeepSpeedTransformerLayer"


class AsyncIOBuilder(OpBuilder):
    NAME, PROVIDED_BY = "async_io", "offload to nvme"


class UtilsBuilder(OpBuilder):
    NAME, PROVIDED_BY = "utils", "torch"

    def load(self, verbose: bool = False) -> SimpleNamespace:
        """Return torch's `flatten` and `unflatten` for lists of dense tensors."""
        return SimpleNamespace(flatten=flatten_dense_tensors, unflatten=unflatten_dense_tensors)


# Features that dsbackend lacks. User code imports these builders to find that out.


class EvoformerAttnBuilder(OpBuilder):
    NAME = "evoformer_attn"


class FPQuantizerBuilder(OpBuilder):
    NAME = "fp_quantizer"


class GDSBuilder(OpBuilder):
    NAME = "gds"


class InferenceBuilder(OpBuilder):
    NAME = "transformer_inference"


class QuantizerBuilder(OpBuilder):
    NAME = "quantizer"


class RandomLTDBuilder(OpBuilder):
    NAME = "random_ltd"


ALL_OPS = {builder.NAME: builder() for builder in OpBuilder.__subclasses__()}
