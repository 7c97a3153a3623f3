"""`deepspeed.ops.op_builder.builder`: user code asks a builder whether a feature can run."""

from typing import Any, ClassVar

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
        import torch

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
