"""Running a module's code on a small input, to check that a rewrite of it computes the same function.

At start-up the real weights may be sharded, on the meta device or far too large to multiply on the host, and a call of
the real module would run the user's hooks and change its state. So a probe runs a copy that has the same classes and
settings, no hooks, and random placeholder weights. A large placeholder takes one row of memory, and a product with it
is replaced by one of low rank. A model of any size is thus run in milliseconds.
"""

import inspect
import random
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsbackend._torch_private import own_buffers, own_children, own_parameters, set_call_override, tree_leaves
from dsbackend.device.current import fork_generators
from dsbackend.patching.forwards import foreign_forward, forget_patches
from dsbackend.patching.transformers import is_config, portable_config

_CPU = torch.device("cpu")
_LARGE_NUMEL = 2**16
_RANK = 4
_EMBEDDING_ROWS = 61
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout)

Copies = dict[nn.Module, Any]  # Each module's copy. A probe sets attributes of any name on them.


class Probe:
    """Makes the copies and the inputs. Equal requests give equal values, on every rank."""

    def __init__(self, device: torch.device = _CPU, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.dtype = dtype
        self._values: dict[object, Tensor] = {}

    def random(self, shape: Sequence[int], name: str = "") -> Tensor:
        """Normal values that depend only on the arguments. They are cached, so clone them before any write."""
        key = (tuple(shape), name)
        if key not in self._values:
            generator = torch.Generator(_CPU).manual_seed(zlib.crc32(repr(key).encode()))
            values = torch.randn(key[0], generator=generator, device=_CPU, dtype=torch.float32)
            self._values[key] = values.to(self.device, self.dtype)
        return self._values[key]

    def token_ids(self, *shape: int) -> Tensor:
        """Small ids, above those that models usually reserve for padding and the ends of a text."""
        return (self.random(shape, "ids").abs() * 100).long() % 5 + 3

    def parameter(self, shape: Sequence[int], name: str) -> nn.Parameter:
        if len(shape) > 1 and prod(shape) > _LARGE_NUMEL:
            return nn.Parameter(self.random(shape[-1:], name).expand(*shape))
        return nn.Parameter(self.random(shape, name) / (max(shape[-1], 1) ** 0.5 if len(shape) > 1 else 1))

    def copy(self, root: nn.Module, training: bool = False, attention: str | None = None) -> Copies:
        """Copy `root` and every module within it. `attention` selects transformers' attention function."""
        copies: Copies = {module: object.__new__(type(module)) for module in root.modules()}
        for module in copies:
            # The wrapper that torch.compile returns gets the copy of the module within it.
            if (compiled := own_children(module).get("_orig_mod")) is not None:
                copies[module] = copies[compiled]
        copy_config = partial(portable_config, copies={}, attention=attention)
        for module, copy in copies.items():
            if type(copy) is type(module):
                self._fill(copy, module, copies, copy_config)
                copy.training = training
        return copies

    @contextmanager
    def running(self) -> Iterator[None]:
        """Call copies within this. Dropout is off, and the random generators are left as they were."""
        python_state = random.getstate()
        with (
            fork_generators(self.device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
            self.device,
            _CheapOperations(self),
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            random.seed(0)
            try:
                yield
            finally:
                random.setstate(python_state)

    def agree(self, found: Tensor, wanted: Tensor) -> bool:
        """Whether two results differ by no more than rounding."""
        if found.shape != wanted.shape:
            return False
        tolerance = 1e-4 if self.dtype == torch.float32 else 3e-2
        return torch.allclose(found.detach().float(), wanted.detach().float(), tolerance, tolerance, equal_nan=True)

    def low_rank_linear(self, in_features: int, out_features: int, x: Tensor) -> Tensor:
        down = self.random((in_features, _RANK), "down").detach().requires_grad_()
        return x.to(self.dtype) @ down @ self.random((_RANK, out_features), "up") / (in_features * _RANK) ** 0.5

    def _fill(self, copy: Any, module: nn.Module, copies: Copies, copy_config: Callable[[Any], Any]) -> None:
        def translate(value: Any) -> Any:
            if isinstance(value, nn.Module):
                return copies.get(value, value)
            if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
                return MethodType(value.__func__, translate(value.__self__))
            if isinstance(value, nn.Parameter):
                return self.parameter(_full_shape(value), "")
            if isinstance(value, Tensor):
                return self._buffer(value)
            if is_config(value):
                return copy_config(value)
            if isinstance(value, list):
                return [translate(item) for item in value.copy()]
            return value.copy() if type(value) in (dict, set) else value

        nn.Module.__init__(copy)  # It makes empty tables of hooks.
        state = vars(copy)
        state.update({name: translate(value) for name, value in vars(module).items() if name not in state})
        forget_patches(copy)
        set_call_override(copy, None)
        if state.get("gradient_checkpointing"):
            copy.gradient_checkpointing = False
        for name, param in own_parameters(module).items():
            own_parameters(copy)[name] = None if param is None else self.parameter(_full_shape(param), name)
        own_buffers(copy).update({name: translate(buffer) for name, buffer in own_buffers(module).items()})
        own_children(copy).update({name: translate(child) for name, child in own_children(module).items()})
        if isinstance(foreign := foreign_forward(module), MethodType):
            copy.forward = translate(foreign)
        elif stub := self._stub_for(module):
            copy.forward = stub

    def _stub_for(self, module: nn.Module) -> Callable[..., Tensor] | None:
        """A forward for a layer whose own cannot use placeholders: a quantized linear layer, or fused experts."""
        shapes = [_full_shape(param) for param in module.parameters(recurse=False)]
        if "Expert" in type(module).__name__ and any(len(shape) == 3 for shape in shapes):
            return lambda hidden, *args, **kwargs: hidden.clone()
        is_linear = hasattr(module, "in_features") and hasattr(module, "out_features") and not own_children(module)
        if is_linear and "Linear" in type(module).__name__ and type(module).forward is not nn.Linear.forward:
            return partial(self.low_rank_linear, module.in_features, module.out_features)  # type: ignore[arg-type]
        return None

    def _buffer(self, buffer: Tensor) -> Tensor:
        if buffer.is_meta:
            is_float = buffer.is_floating_point()
            return self.random(buffer.shape).clone() if is_float else torch.ones_like(buffer, device=self.device)
        if buffer not in self._values:
            dtype = self.dtype if buffer.is_floating_point() and buffer.itemsize == 2 else buffer.dtype
            self._values[buffer] = buffer.detach().to(self.device, dtype, copy=True)
        return self._values[buffer].clone() if buffer.numel() <= _LARGE_NUMEL else self._values[buffer]


def probes_for(device: torch.device) -> list[Probe]:
    """The host's comes first. Code with kernels of its own may run only on the device, and in 16 bits."""
    return [Probe()] if device.type == "cpu" else [Probe(), Probe(device, torch.bfloat16)]


def call_with(module: nn.Module, first: Tensor, inputs: Mapping[str, Any] | None = None, **offered: Any) -> Any:
    """Call a module with `first`, `inputs`, those of `offered` that it names, and None for whatever else it needs."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:]
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    wanted = [each.name for each in named if each.name in offered or each.default is each.empty]
    return module(first, **{name: offered.get(name) for name in wanted} | dict(inputs or {}))


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class _CheapOperations(TorchFunctionMode):
    """Skips dropout, and avoids the operations that would expand a large placeholder in memory."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _DROPOUTS:
            return args[0]
        if function is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        if function is torch.addmm and len(args) == 3 and args[2].numel() > _LARGE_NUMEL and not args[2].stride(0):
            return self._probe.low_rank_linear(args[2].shape[0], args[2].shape[1], args[1])  # GPT-2's layers.
        if function in (F.linear, F.embedding) and len(args) > 1 and args[1].dim() == 2 and not args[1].stride(0):
            rows, columns = args[1].shape
            if function is F.linear:
                return self._probe.low_rank_linear(columns, rows, args[0])
            return self._probe.random((_EMBEDDING_ROWS, columns)).detach().requires_grad_()[args[0] % _EMBEDDING_ROWS]
        return function(*args, **kwargs)


def _full_shape(param: Tensor) -> tuple[int, ...]:
    return tuple(vars(param).get("ds_shape") or param.shape)
