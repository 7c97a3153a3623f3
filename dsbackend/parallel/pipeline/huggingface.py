"""A Hugging Face causal language model as a `PipelineModule`.

Each decoder layer needs masks and rotary tables that only the model's own `forward` knows how to make. So the first
layer runs that `forward` with stubs in place of the decoder layers, and records what each stub is given. These
arguments then travel down the pipeline with the hidden states.
"""

import copy
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from dsbackend._torch_private import own_children, set_own_children
from dsbackend.errors import UnsupportedError
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.parallel.pipeline.ties import named_tensors
from dsbackend.patching.transformers import next_tokens
from dsbackend.sharding.spec import set_global_name

# Those whose forward is known to be: embed, call each layer on the hidden states alone, normalize, and project.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "olmo2", "phi3")

# The hidden states, the distinct sets of keyword arguments, and which of them each decoder layer takes.
DecoderState = tuple[Tensor, tuple[dict[str, Any], ...], str]


def from_causal_lm(model: Any, module_class: type[PipelineModule] = PipelineModule, **options: Any) -> PipelineModule:
    """Cut a Llama-style model of transformers, with its weights, into a pipeline.

    A micro-batch is `(input_ids, labels)` or `((input_ids, attention_mask), labels)`, with labels as transformers takes
    them: not shifted, and -100 where there is no loss. Checkpoints use the model's own parameter names.

    Args:
        model: A `...ForCausalLM` model whose type is in `MODEL_TYPES`.
        module_class: `PipelineModule` or a subclass.
        **options: Passed to `module_class`, such as `num_stages`.

    Returns:
        This rank's stage.
    """
    options.setdefault("loss_fn", causal_lm_loss)
    module = module_class(causal_lm_layers(model), **options)
    module.config = copy.deepcopy(model.config)  # Checkpoints keep it, and merging writes it beside the weights.
    module.config.architectures = [type(model).__name__]
    return module


def causal_lm_layers(model: Any) -> list[nn.Module]:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind not in MODEL_TYPES or not hasattr(model, "lm_head") or not hasattr(model.model, "layers"):
        raise UnsupportedError(
            f"from_causal_lm takes the ForCausalLM model of one of {', '.join(MODEL_TYPES)}, and got a "
            f"{type(model).__name__}. For another model, give PipelineModule your own list of its layers."
        )
    names = defaultdict(list)
    for name, tensor in named_tensors(model, remove_duplicate=False):
        names[tensor].append(name)
    for tensor, own in names.items():
        set_global_name(tensor, *own)
    blocks = [DecoderLayer(layer, index) for index, layer in enumerate(model.model.layers)]
    return [Embedding(model.model), *blocks, Head(model.model.norm, model.lm_head)]


def causal_lm_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy of each token's prediction of the next."""
    return functional.cross_entropy(logits.float().flatten(0, -2), next_tokens(labels).flatten())


class Embedding(nn.Module):
    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self._calls: list[dict[str, Any]] = []
        self.decoder = copy.copy(decoder)
        stubs = nn.ModuleList(_StubLayer(layer, self._calls) for layer in decoder.layers)
        set_own_children(self.decoder, {**own_children(decoder), "layers": stubs, "norm": nn.Identity()})

    def forward(self, inputs: Tensor | tuple[Tensor, ...]) -> DecoderState:
        input_ids, attention_mask = (inputs, None) if isinstance(inputs, Tensor) else inputs
        self._calls.clear()
        hidden = self.decoder(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]
        keys = [tuple(map(id, keywords.values())) for keywords in self._calls]
        distinct = dict(zip(keys, self._calls, strict=True))
        self._calls.clear()
        return hidden, tuple(distinct.values()), "".join(str(list(distinct).index(key)) for key in keys)


class DecoderLayer(nn.Module):
    def __init__(self, layer: nn.Module, index: int) -> None:
        super().__init__()
        self.layer = layer
        self.index = index

    def forward(self, state: DecoderState) -> DecoderState:
        hidden, keywords, choices = state
        output = self.layer(hidden, **keywords[int(choices[self.index])])
        return output if isinstance(output, Tensor) else output[0], keywords, choices


class Head(nn.Module):
    def __init__(self, norm: nn.Module, projection: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.projection = projection

    def forward(self, state: DecoderState) -> Tensor:
        return self.projection(self.norm(state[0]))


class _StubLayer(nn.Module):
    def __init__(self, layer: nn.Module, calls: list[dict[str, Any]]) -> None:
        super().__init__()
        self.attention_type = getattr(layer, "attention_type", None)
        self._calls = calls

    def forward(self, hidden: Tensor, **keywords: Any) -> Tensor:
        self._calls.append(keywords)
        return hidden
