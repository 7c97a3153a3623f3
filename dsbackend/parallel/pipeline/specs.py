"""Layers that are described now, and built only by the stage that holds them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from dsbackend.errors import ConfigError


class LayerSpec:
    """Stands for `typename(*module_args, **module_kwargs)`."""

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise ConfigError(
                f"A LayerSpec takes a subclass of torch.nn.Module, and got {typename!r}. A function or a module that "
                "is already built goes into the list of layers as it is."
            )
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self, log: bool = False) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)

    def __repr__(self) -> str:
        arguments = [*map(repr, self.module_args), *(f"{key}={value!r}" for key, value in self.module_kwargs.items())]
        return f"{self.typename.__name__}({', '.join(arguments)})"


class TiedLayerSpec(LayerSpec):
    """Layers with one `key` are one module on a stage, and share the weights `tied_weight_attr` across stages.

    `forward_fn(module, inputs)` replaces the call of the module.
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
        self.key, self.forward_fn = key, forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)


Layer = LayerSpec | Callable[[Any], Any]


def built(layer: Layer) -> Callable[[Any], Any]:
    return layer.build() if isinstance(layer, LayerSpec) else layer


def name_of(layer: Layer) -> str:
    """The name of a layer's class or function."""
    if isinstance(layer, LayerSpec):
        return layer.typename.__name__
    return getattr(layer, "__name__", type(layer).__name__)
