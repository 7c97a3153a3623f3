"""The layer kernels' inputs, and each kernel as a model would write it, as torch has it, and as the GPU peers do."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dsbackend_kernels as kernels
from benchmarks.harness.report import has_deepspeed

EPS = 1e-5


@dataclass(frozen=True)
class Sizes:
    tokens: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int


SIZES = {
    "smollm2-135m": Sizes(2048, 576, 1536, 9, 3, 49152),
    "llama3-8b": Sizes(4096, 4096, 14336, 32, 8, 128256),
    "tiny": Sizes(8, 32, 64, 4, 2, 64),  # To try the benchmark out.
}


@dataclass
class Case:
    inputs: Callable[[], list[Tensor]]  # Gradients are taken of those that require one.
    ours: Callable[..., Any]
    composed: Callable[..., Any]
    peers: dict[str, Callable[..., Any]] = field(default_factory=dict)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return weight * (centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype) + bias


def add_then(norm: Callable[..., Tensor], x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norm(total, weight), total


def torch_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def gpt2_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half, cos, sin = q.shape[-1] // 2, cos.unsqueeze(1), sin.unsqueeze(1)
    return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin for x in (q, k))


def masked_softmax(x: Tensor, mask: Tensor) -> Tensor:
    return (x * 0.125).masked_fill(mask, -math.inf).softmax(-1, dtype=torch.float32).to(x.dtype)


def cases(sizes: Sizes, dtype: torch.dtype, device: str) -> dict[str, Case]:
    def random(*shape: int, grad: bool = True) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=grad)

    def floats(*shapes: tuple[int, ...]) -> Callable[[], list[Tensor]]:
        return lambda: [random(*shape) for shape in shapes]

    def labels() -> Tensor:
        return torch.randint(sizes.vocabulary, (tokens,), device=device)

    def heads() -> list[Tensor]:
        dim = sizes.hidden // sizes.heads
        q, k = (random(1, tokens, count, dim).transpose(1, 2) for count in (sizes.heads, sizes.key_heads))
        return [q, k, random(1, tokens, dim, grad=False), random(1, tokens, dim, grad=False)]

    def head() -> list[Tensor]:
        weight = random(sizes.vocabulary, sizes.hidden, grad=False) * 0.02
        return [random(*narrow), weight.requires_grad_(), labels()]

    def scores() -> list[Tensor]:
        return [random(1, sizes.heads, 2048, 2048), torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)]

    tokens, torch_op = sizes.tokens, "torch's fused op"
    narrow, wide, vector = (tokens, sizes.hidden), (tokens, sizes.inner), (sizes.hidden,)
    result = {
        "rms_norm": Case(
            floats(narrow, vector), partial(kernels.rms_norm, eps=EPS), rms_norm, {torch_op: torch_rms_norm}
        ),
        "rms_norm+residual": Case(
            floats(narrow, narrow, vector),
            lambda x, residual, weight: kernels.rms_norm(x, weight, EPS, residual=residual),
            partial(add_then, rms_norm),
            {torch_op: partial(add_then, torch_rms_norm)},
        ),
        "layer_norm": Case(
            floats(narrow, vector, vector),
            partial(kernels.layer_norm, eps=EPS),
            layer_norm,
            {torch_op: lambda x, weight, bias: F.layer_norm(x, vector, weight, bias, EPS)},
        ),
        "swiglu": Case(floats(wide, wide), kernels.swiglu, lambda gate, up: F.silu(gate) * up),
        "geglu": Case(
            floats(wide, wide),
            partial(kernels.geglu, approximate="tanh"),
            lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        ),
        "bias_gelu": Case(floats(wide, wide[1:]), kernels.bias_gelu, lambda x, bias: F.gelu(x + bias)),
        "bias_gelu+tanh": Case(
            floats(wide, wide[1:]),
            partial(kernels.bias_gelu, approximate="tanh"),
            lambda x, bias: gpt2_gelu(x + bias),
            {torch_op: lambda x, bias: F.gelu(x + bias, approximate="tanh")},
        ),
        "rotary": Case(heads, kernels.rotary, rotary),
        "cross_entropy": Case(
            lambda: [random(tokens, sizes.vocabulary), labels()],
            kernels.cross_entropy,
            lambda logits, labels: F.cross_entropy(logits.float(), labels),
            {torch_op: F.cross_entropy},
        ),
        "linear_cross_entropy": Case(
            head, kernels.linear_cross_entropy, lambda x, weight, y: F.cross_entropy(F.linear(x, weight).float(), y)
        ),
    }
    if device == "cuda":  # On the CPU these three are the references themselves.
        result["bias_dropout_add"] = Case(
            floats(narrow, vector, narrow),
            partial(kernels.bias_dropout_add, p=0.1),
            lambda x, bias, residual: F.dropout(x + bias, 0.1) + residual,
        )
        masked, causal = kernels.scaled_masked_softmax, kernels.scaled_causal_softmax
        result["scaled_masked_softmax"] = Case(scores, partial(masked, scale=0.125), masked_softmax)
        result["scaled_causal_softmax"] = Case(scores, lambda x, _: causal(x, 0.125), masked_softmax)
        for peer, functions in (("DeepSpeed", _deepspeed()), ("Liger", _liger())):
            for name, function in functions.items():
                result[name].peers[peer] = function
    return result


def _deepspeed() -> dict[str, Callable[..., Any]]:
    """Those of its Triton ops that have a backward pass."""
    if not has_deepspeed():
        return {}
    from deepspeed.ops.triton_ops.chunked_cross_entropy import chunked_cross_entropy
    from deepspeed.ops.triton_ops.fused_rms_norm import fused_rms_norm
    from deepspeed.ops.triton_ops.fused_rotary_pos_emb import fused_apply_rotary_pos_emb
    from deepspeed.ops.triton_ops.swiglu_triton import swiglu

    return {
        "rms_norm": partial(fused_rms_norm, eps=EPS),
        "swiglu": swiglu,
        "rotary": fused_apply_rotary_pos_emb,
        "cross_entropy": chunked_cross_entropy,
    }


def _liger() -> dict[str, Callable[..., Any]]:
    if importlib.util.find_spec("liger_kernel") is None:
        print("Liger Kernel is left out. To include it: pip install liger-kernel")
        return {}
    from liger_kernel.transformers import functional as liger

    return {
        "rms_norm": partial(liger.liger_rms_norm, eps=EPS),
        "rms_norm+residual": partial(liger.liger_fused_add_rms_norm, eps=EPS),
        "layer_norm": partial(liger.liger_layer_norm, eps=EPS),
        "swiglu": liger.liger_swiglu,
        "geglu": liger.liger_geglu,
        "rotary": liger.liger_rope,
        "cross_entropy": liger.liger_cross_entropy,
        "linear_cross_entropy": liger.liger_fused_linear_cross_entropy,
    }
