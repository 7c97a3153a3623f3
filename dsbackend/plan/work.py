"""What each module of a model computes, moves and saves for one token.

A copy of the model (see `patching.probe`) runs on a few tokens, at its true widths, with stubs for its products. So the
counts follow the model's own code. A module that is fused saves only what enters it and what its products make. A
model that cannot be run so is estimated from the shapes of its weights.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsbackend._torch_private import own_children, own_parameters, storage_id
from dsbackend.log import logger
from dsbackend.patching.probe import Probe, tensors_in
from dsbackend.patching.transformers import attention_implementation, is_conv1d
from dsbackend.plan.models import Model
from dsbackend.zero.attributes import full_shape

_TOKENS = 23  # A prime that divides no usual width, so that a tensor's shape shows whether it grows with the tokens.
_BATCHED_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
# Autograd keeps about the inputs and outputs of every matrix; norms and activation functions add a quarter to that.
_SAVED_BY_SHAPES = 1.25


class Product(NamedTuple):
    inputs: int
    outputs: int
    weight: nn.Parameter
    rows: float = 1  # For each token. Experts have one for each that a token is sent to.
    needs_input_grad: bool = True
    experts: int = 0  # How many such matrices the weight stacks.


@dataclass
class Work:
    """Of a module's own code, without its children. Sizes are bytes for each token."""

    products: list[Product] = field(default_factory=list)
    calls: int = 0
    traffic: float = 0  # Read and written by elementwise operators in forward.
    widest: int = 0  # The most elements of any of their tensors.
    saved: float = 0
    has_backward: bool = False
    is_fused: bool = False
    is_last: bool = False  # Whether its block saves nothing after this product, so that recomputation stops before it.
    attention: float = 0  # Forward operations for each key.
    attended: int = 0  # The elements of the queries and the outputs,
    keys: int = 0  # and of the keys and the values.
    scores: float = 0  # Saved for each key, by attention that is not fused.


def count_work(model: Model, dtype: torch.dtype, fused: Collection[nn.Module] = ()) -> dict[nn.Module, Work]:
    if model.config is not None:
        try:
            return _Trace(model, dtype, fused).run()
        except Exception as error:  # It is the model's own code.
            logger.warning(
                f"{model.description} could not be run on a few tokens, so its activations are estimated from the "
                f"shapes of its weights ({type(error).__name__}: {error})."
            )
    return _by_shapes(model, dtype.itemsize)


def matrix_of(module: nn.Module) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs, also if it is quantized."""
    if own_children(module) or own_parameters(module).get("weight") is None:
        return None
    if is_conv1d(module):
        inputs, outputs = full_shape(module.get_parameter("weight"))
        return inputs, outputs
    settings = vars(module)
    return (settings["in_features"], settings["out_features"]) if "out_features" in settings else None


def _stacks_of(module: nn.Module) -> list[nn.Parameter]:
    stacks = [param for param in module.parameters(recurse=False) if len(full_shape(param)) == 3]
    return stacks if "Expert" in type(module).__name__ else []


def _work_of_experts(experts: nn.Module, model: Model, itemsize: int) -> Work:
    """Tokens are copied to their experts, pass the two products and the activation, and are weighted and summed."""
    hidden, rows = model.hidden_size, model.experts_per_token
    work = Work(calls=20, has_backward=True)
    for stack in _stacks_of(experts):
        count, *sizes = full_shape(stack)
        work.products.append(Product(hidden, prod(sizes) // hidden, stack, rows, experts=count))
    inner = sum(product.outputs for product in work.products)
    work.saved = rows * (2 * hidden + inner + min(product.outputs for product in work.products)) * itemsize
    work.traffic = rows * (3 * hidden + 5 * inner / 3) * itemsize
    work.widest = rows * max(hidden, inner // 3)
    return work


def _by_shapes(model: Model, itemsize: int) -> dict[nn.Module, Work]:
    works: dict[nn.Module, Work] = {}
    head = model.head
    for module in model.module.modules():
        matrices = [param for param in module.parameters(recurse=False) if len(full_shape(param)) > 1]
        if _stacks_of(module) and model.hidden_size:
            works[module] = _work_of_experts(module, model, itemsize)
        elif matrices and not isinstance(module, nn.Embedding):
            outputs, *others = full_shape(matrices[0])
            inputs, outputs = matrix_of(module) or (prod(others), outputs)
            size = (inputs + outputs * (module is not head)) * itemsize * _SAVED_BY_SHAPES
            products = [Product(inputs, outputs, matrices[0])]
            works[module] = Work(products, calls=5, traffic=2 * size, widest=inputs, saved=size, has_backward=True)
    hidden = model.hidden_size
    for block in model.blocks if hidden else ():
        works[block] = Work(has_backward=True, attention=4 * hidden, attended=2 * hidden, keys=2 * hidden)
    return works


class _Stub(torch.autograd.Function):
    """Stands for a kernel: it saves what that would, and returns a tensor of its output's shape."""

    @staticmethod
    def forward(ctx: Any, shape: Sequence[int], num_saved: int, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors[:num_saved])
        return torch.full(shape, 0.01, dtype=tensors[0].dtype)


class _Trace(TorchFunctionMode):
    def __init__(self, model: Model, dtype: torch.dtype, fused: Collection[nn.Module]) -> None:
        super().__init__()
        self._model = model
        self._probe = Probe(dtype=dtype)
        self._fused = {inner for module in fused for inner in module.children() if not own_parameters(inner)} | {*fused}
        self._works: dict[nn.Module, Work] = defaultdict(Work)
        self._running = [model.module]
        self._makers: dict[int, nn.Module] = {}  # By storage.
        self._last_product: nn.Module | None = None  # Unless something has been saved since.
        self._saved: set[int] = set()
        self._alive: list[Tensor] = []  # So that no storage's number is used twice.

    def run(self) -> dict[nn.Module, Work]:
        model = self._model
        is_eager = attention_implementation(model.config) == "eager"
        with self._probe.running():
            copies = self._probe.copy(model.module, training=True, attention="eager" if is_eager else "sdpa")
            for module, copy in copies.items():
                self._prepare(module, copy)
            inputs = {"input_ids": self._probe.token_ids(1, _TOKENS), "use_cache": False}
            if model.config.is_encoder_decoder:
                inputs["decoder_input_ids"] = inputs["input_ids"]
            with torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor), self:
                copies[model.module](**inputs)
        return dict(self._works)

    def _prepare(self, module: nn.Module, copy: Any) -> None:
        for name, param in module.named_parameters(recurse=False):
            own_parameters(copy)[name].requires_grad = param.requires_grad
        if matrix_of(module):
            copy.forward = partial(self._linear, module, copy)
        elif _stacks_of(module):
            copy.forward = partial(self._experts, module)
        else:
            self._works[module].is_fused = module in self._fused

        def enter(_copy: nn.Module, args: Any) -> None:
            self._running.append(module)
            is_kernel = self._works[module].is_fused and not own_children(module) and not isinstance(module, nn.Dropout)
            for tensor in tensors_in(args)[:1] if is_kernel else ():
                if tensor.requires_grad:
                    self._keep(tensor)

        def leave(_copy: nn.Module, _args: Any, output: Any) -> Any:
            self._running.pop()
            if matrix_of(module):
                self._last_product = module
            elif self._last_product and module in self._model.blocks:
                self._works[self._last_product].is_last = True
            return output.detach() if isinstance(module, nn.Embedding) and not module.weight.requires_grad else None

        copy.register_forward_pre_hook(enter)
        copy.register_forward_hook(leave)

    def _linear(self, module: nn.Module, copy: Any, x: Tensor, *_: Any) -> Tensor:
        inputs, outputs = matrix_of(module) or (0, 0)
        weight = module.get_parameter("weight")
        work = self._works[module]
        work.products.append(Product(inputs, outputs, weight, x.numel() / inputs / _TOKENS, x.requires_grad))
        work.calls += 1
        return self._made(_Stub.apply((*x.shape[:-1], outputs), int(weight.requires_grad), x, copy.weight))

    def _experts(self, module: nn.Module, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        work = _work_of_experts(module, self._model, hidden.itemsize)
        work.has_backward = hidden.requires_grad or any(each.weight.requires_grad for each in work.products)
        work.saved *= work.has_backward
        self._works[module] = work
        return self._made(_Stub.apply(hidden.shape, 0, hidden))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        work = self._works[self._running[-1]]
        if function is F.scaled_dot_product_attention:
            return self._attend(work, *tensors_in((args, kwargs))[:3])
        if function is F.dropout and kwargs.get("training") and kwargs.get("p"):
            output = torch.native_dropout(args[0], kwargs["p"], True)[0]  # The probe would skip it.
        else:
            output = function(*args, **kwargs)
        if not isinstance(output, Tensor) or matrix_of(self._running[-1]) or _stacks_of(self._running[-1]):
            return output
        inputs = tensors_in(args)
        if storage_id(output) not in map(storage_id, inputs):
            self._count(work, getattr(function, "__name__", ""), inputs, self._made(output))
        return output

    def _attend(self, work: Work, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, tokens, size = query.shape
        width = heads * (size + value.shape[-1])
        work.attention += 2 * width
        work.attended += width
        work.keys += (key.numel() + value.numel()) // _TOKENS
        work.calls += 2
        output = self._made(_Stub.apply((batch, tokens, heads, value.shape[-1]), 0, query, key, value))
        for tensor in (query, key, value, output) if output.requires_grad else ():
            self._keep(tensor)
        work.has_backward |= output.requires_grad
        return output.transpose(1, 2)

    def _count(self, work: Work, name: str, inputs: list[Tensor], output: Tensor) -> None:
        work.calls += 1
        work.has_backward |= output.requires_grad
        tensors = [*inputs, output]
        if not any(map(_is_scores, tensors)):
            growing = [tensor for tensor in tensors if _grows(tensor)]
            work.traffic += sum(tensor.numel() * tensor.itemsize for tensor in growing) / _TOKENS
            work.widest = max([work.widest, *(tensor.numel() // _TOKENS for tensor in growing)])
        elif name in _BATCHED_PRODUCTS:
            width = [tensor for tensor in tensors if not _is_scores(tensor)][-1].numel() // _TOKENS
            work.attention += 2 * width
            work.attended += width
            work.keys += width

    def _made(self, tensor: Tensor) -> Tensor:
        self._alive.append(tensor)
        self._makers.setdefault(storage_id(tensor), self._running[-1])
        return tensor

    def _save(self, tensor: Tensor) -> Tensor:
        self._last_product = None
        maker = self._makers.get(storage_id(tensor))
        if not self._works[self._running[-1]].is_fused or _is_scores(tensor) or (maker and matrix_of(maker)):
            self._keep(tensor)
        return tensor

    def _keep(self, tensor: Tensor) -> None:
        """It counts once. A linear layer's input counts for its maker, which tensor parallelism may divide or not."""
        storage = storage_id(tensor)
        if storage not in self._saved and _grows(tensor):
            self._saved.add(storage)
            self._alive.append(tensor)
            module = self._running[-1]
            work = self._works[self._makers.get(storage, module) if matrix_of(module) else module]
            if _is_scores(tensor):
                work.scores += tensor.untyped_storage().nbytes() / _TOKENS**2
            else:
                work.saved += tensor.untyped_storage().nbytes() / _TOKENS


def _grows(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and _TOKENS in tensor.shape


def _is_scores(tensor: Tensor) -> bool:
    return tensor.shape[-2:] == (_TOKENS, _TOKENS)
