"""DeepSpeed's op builders: user code asks a builder whether a feature can run."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from dsbackend._torch_private import flatten_dense_tensors, unflatten_dense_tensors
from dsbackend.errors import UnsupportedError


class OpBuilder:
    """Says whether dsbackend has a feature. There is nothing to build, because all C++ is compiled on install.

    Args:
        name: The name for messages. The default is the class's `NAME`.
    """

    NAME: ClassVar[str]
    # What provides the feature, or None if dsbackend lacks it.
    PROVIDED_BY: ClassVar[str | None] = None

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    @staticmethod
    def is_rocm_pytorch() -> bool:
        """Return whether torch was built for AMD's GPUs."""
        return torch.version.hip is not None

    def absolute_name(self) -> str:
        """Return the name that DeepSpeed gives the compiled module."""
        return f"deepspeed.ops.{self.NAME}_op"

    def is_compatible(self, verbose: bool = False) -> bool:
        """Check for the feature.

        Args:
            verbose: Unused, because nothing is printed.

        Returns:
            Whether dsbackend has it.
        """
        return self.PROVIDED_BY is not None

    def load(self, verbose: bool = False) -> Any:
        """Raise unless dsbackend has the feature.

        Args:
            verbose: Unused, because nothing is printed.

        Returns:
            A stub of the compiled module, which names the replacement when one of its functions is asked for.
        """
        if self.PROVIDED_BY is None:
            raise UnsupportedError(f"dsbackend does not have DeepSpeed's {self.name} op. Run this job on DeepSpeed.")
        return _LoadedOp(self.name, self.PROVIDED_BY)

    def jit_load(self, verbose: bool = False) -> Any:
        """The same as `load`."""
        return self.load(verbose)


class _LoadedOp:
    def __init__(self, name: str, provided_by: str) -> None:
        self._name, self._provided_by = name, provided_by

    def __getattr__(self, function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(function)
        raise UnsupportedError(
            f"dsbackend does not have {function}, an internal function of DeepSpeed's {self._name} op. "
            f"Use {self._provided_by} instead."
        )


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


BUILDERS = {builder.__name__: builder for builder in OpBuilder.__subclasses__()}
