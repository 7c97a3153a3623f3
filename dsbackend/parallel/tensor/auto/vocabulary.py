"""Deciding whether a language model's embedding and head are split along the vocabulary."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from dsbackend._torch_private import own_children
from dsbackend.config.tensor_parallel import TensorParallel
from dsbackend.errors import UnsupportedError
from dsbackend.parallel.tensor.auto.pairs import HEAD_NAMES, is_column_style, linear_within
from dsbackend.parallel.tensor.auto.planning import widths
from dsbackend.patching.transformers import is_causal_loss
from dsbackend.zero.partitioned import parameter_type


class VocabularyPlan(NamedTuple):
    embedding: nn.Embedding | None
    head: nn.Module | None
    gathers_logits: bool
    causal_model: Any  # The transformers model whose loss the head feeds, if that is the stock causal one.


def owners_of(model: nn.Module) -> dict[nn.Parameter, set[nn.Module]]:
    """The modules that hold each parameter. A tied weight has several."""
    owners: dict[nn.Parameter, set[nn.Module]] = defaultdict(set)
    for module in model.modules():
        for param in module.parameters(recurse=False):
            owners[param].add(module)
    return owners


def plan_vocabulary(
    model: nn.Module,
    styles: Mapping[nn.Module, str],
    options: TensorParallel,
    owners: Mapping[nn.Parameter, set[nn.Module]],
    degree: int,
) -> VocabularyPlan:
    """They are split if the plan or the config says so. Tied weights are split for all their users, or not at all."""
    holder, head = _first_child(model, HEAD_NAMES)
    embedding = _first_child(model, ("embed_tokens", "embed_in", "wte", "word_embeddings"))[1]
    can_split = {}
    if head is not None and (linear := linear_within(head)) and widths(head)[1] >= degree:
        can_split[linear] = options.vocab_parallel_lm_head or is_column_style(styles.get(head))
    if _is_plain_embedding(embedding) and embedding.num_embeddings >= degree:
        can_split[embedding] = options.vocab_parallel_embedding or styles.get(embedding) == "embedding_rowwise"

    split: set[nn.Module] = set()
    for layer in filter(can_split.get, can_split):
        users = set().union(*(owners[param] for param in layer.parameters()))
        if users <= can_split.keys():
            split |= users
    embedding = embedding if embedding in split else None
    head = head if head is not None and linear_within(head) in split else None
    causal_model = holder if _has_stock_causal_loss(holder) else None

    if options.vocab_parallel_embedding and embedding is None:
        raise UnsupportedError(
            "tensor_parallel.vocab_parallel_embedding needs a plain nn.Embedding named embed_tokens, embed_in, wte or "
            "word_embeddings, tied to nothing but the head. Leave the key out."
        )
    if options.vocab_parallel_lm_head and (head is None or causal_model is None):
        raise UnsupportedError(
            "tensor_parallel.vocab_parallel_lm_head needs a linear layer named lm_head or embed_out, in a transformers "
            "model with the stock causal loss. Leave the key out."
        )
    return VocabularyPlan(embedding, head, not options.vocab_parallel_lm_head, causal_model)


def _first_child(model: nn.Module, names: tuple[str, ...]) -> tuple[Any, Any]:
    found = (
        (module, own_children(module)[name])
        for module in model.modules()
        for name in names
        if name in own_children(module)
    )
    return next(found, (None, None))


def _is_plain_embedding(module: Any) -> bool:
    if not isinstance(module, nn.Embedding) or module.max_norm or module.scale_grad_by_freq:
        return False
    return [parameter_type(param) for param in module.parameters()] == [nn.Parameter]


def _has_stock_causal_loss(module: Any) -> bool:
    if "CausalLM" not in type(module).__name__ and "LMHead" not in type(module).__name__:
        return False
    return is_causal_loss(getattr(module, "loss_function", None))
