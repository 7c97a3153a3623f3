"""Layers that are described now, and built only by the stage that holds them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from dsbackend.errors import ConfigError


class LayerSpec:
    """A layer that is built only by the stage that holds it.

    Args:
        typename: A subclass of `torch.nn.Module`.
        *module_args: Passed to its constructor.
        **module_kwargs: Passed to its constructor.
    """

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise ConfigError(
                f"A LayerSpec takes a subclass of torch.nn.Module, and got {typename!r}. A function or a module that "
                "is already built goes into the list of layers as it is."
            )
        self.typename = typename
        self.module_args = module_args
        self.module_kwargs = module_kwargs

    def build(self, log: bool = False) -> nn.Module:
        """Construct the layer.

        Args:
            log: Unused, because nothing is logged.

        Returns:
            A new module.
        """
        return self.typename(*self.module_args, **self.module_kwargs)

    def __repr__(self) -> str:
        arguments = [*map(repr, self.module_args), *(f"{key}={value!r}" for key, value in self.module_kwargs.items())]
        return f"{self.typename.__name__}({', '.join(arguments)})"


class TiedLayerSpec(LayerSpec):
    """A layer that shares weights with the other layers of its key, as an embedding does with the output layer.

    On one stage such layers are one module. Across stages, the gradients of the tied weights are summed.

    Args:
        key: The name that the tied layers share. It has no dots.
        typename: A subclass of `torch.nn.Module`.
        *module_args: Passed to its constructor.
        forward_fn: Called as `forward_fn(module, inputs)` in place of the module.
        tied_weight_attr: The name or names of the weights that stay equal across stages.
        **module_kwargs: Passed to its constructor.
    """

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = "weight",
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        if not isinstance(key, str) or not key or "." in key:
            raise ConfigError(f"The key of a TiedLayerSpec names a module, so it is text without dots. Got {key!r}.")
        self.key = key
        self.forward_fn = forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)


Layer = LayerSpec | Callable[[Any], Any]


def built(layer: Layer) -> Callable[[Any], Any]:
    return layer.build() if isinstance(layer, LayerSpec) else layer


def name_of(layer: Layer) -> str:
    """The name of a layer's class or function."""
    if isinstance(layer, LayerSpec):
        return layer.typename.__name__
    return getattr(layer, "__name__", type(layer).__name__)
