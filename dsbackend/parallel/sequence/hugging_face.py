"""Ulysses attention for transformers models, as Accelerate and the Trainer turn it on."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.collectives import all_gather
from dsbackend.parallel.mpu import ModelParallelUnit, initialize_model_parallel
from dsbackend.parallel.sequence.layer import check_heads, to_heads, to_sequence

Attention = Callable[..., tuple[Tensor, Any]]
# In any other kind of layer, tokens meet outside the attention function or by a mask that it is not told of.
_LAYER_TYPES = {"full_attention", "sliding_attention", "attention", "moe", "dense", "sparse"}


class UlyssesSPAttentionHF:
    """Stands in for one of transformers' attention functions, for every model in the process.

    The model's own mask covers only this rank's tokens, so it is dropped. Packed documents are told apart by
    `position_ids`.
    """

    def __init__(self, core: Attention, is_sdpa: bool, group: Group, model_type: str, disable_in_eval: bool) -> None:
        self.core, self._is_sdpa, self._group = core, is_sdpa, group
        self._model_type, self._disable_in_eval = model_type, disable_in_eval
        self._positions: _Positions | None = None

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str,
        sequence_parallel_size: int,
        micro_batch_size: int,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> ModelParallelUnit | None:
        """Returns the mpu for `initialize`, or None for a size of 1. Batches may have any size and length."""
        if sequence_parallel_size == 1:
            return None
        from transformers import AutoConfig
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        config = getattr(model_name_or_path, "config", None)
        if config is None:
            config = AutoConfig.from_pretrained(model_name_or_path)
        elif config._attn_implementation not in (None, core_attn_implementation):
            raise ConfigError(
                f"core_attn_implementation is {core_attn_implementation!r}, but the model uses "
                f"{config._attn_implementation!r}. Make them agree."
            )
        core = _core_function(core_attn_implementation)
        text = config.get_text_config()
        check_model_config(text, sequence_parallel_size)
        mpu = initialize_model_parallel(sequence_parallel_size=sequence_parallel_size)
        length = seq_length or max_length
        if not seq_length_is_variable and (not length or length % sequence_parallel_size):
            raise ConfigError(
                f"seq_length is {length}. Unless seq_length_is_variable, it should be a multiple of "
                f"sequence_parallel_size, {sequence_parallel_size}."
            )
        attention = cls(core, core_attn_implementation == "sdpa", mpu.mesh["sp"], text.model_type, disable_in_eval)
        ALL_ATTENTION_FUNCTIONS[core_attn_implementation] = attention
        return mpu

    @torch.compiler.disable
    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        own_positions = kwargs.get("position_ids")
        model_type = getattr(getattr(module, "config", None), "model_type", self._model_type)
        is_other_tower = own_positions is None and model_type != self._model_type  # Such as a vision encoder.
        if is_other_tower or (self._disable_in_eval and not module.training):
            return self.core(module, query, key, value, attention_mask, *args, **kwargs)
        if own_positions is None:
            raise UsageError(
                f"Sequence parallelism needs `position_ids`, and {type(module).__name__} got none. Put them in each "
                "batch, before it is split."
            )
        # All layers of a forward get the same tensor, so it is gathered once.
        if self._positions is None or not self._positions.come_from(own_positions):
            self._positions = _Positions(own_positions, self._group)
        kwargs["position_ids"] = self._positions.whole

        tensors = to_heads(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), 1, self._group)
        query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
        view = _WithHeadsPerKey(module, query.shape[1] // key.shape[1])

        def attend(*tensors: Tensor) -> Tensor:
            mask = _window_mask(tensors[0], kwargs.get("sliding_window")) if self._is_sdpa else None
            return self.core(view, *tensors, mask, *args, **kwargs)[0]

        # Flash attention finds documents and windows by itself.
        documents = self._positions.documents() if self._is_sdpa else None
        context = _by_document(attend, documents, query, key, value) if documents else attend(query, key, value)
        return to_sequence(context, 1, self._group), None


def check_model_config(text: Any, degree: int) -> None:
    """Refuse a model whose sequences cannot be split over `degree` ranks. `text` is its text model's config."""
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES):
        raise UnsupportedError(
            f"This {text.model_type} model has layers of the types {others}, which would not see the other ranks' "
            "tokens. Train it without sequence parallelism."
        )
    heads = getattr(text, "num_attention_heads", None)
    if not heads:
        raise UnsupportedError(f"This {text.model_type} model has no attention. Train it without sequence parallelism.")
    check_heads(degree, heads, getattr(text, "num_key_value_heads", None) or heads)


class _Positions:
    """The positions of the whole sequence."""

    def __init__(self, own: Tensor, group: Group) -> None:
        self._own, self._version = own, _version_of(own)
        self.whole = all_gather(own, -1, group)
        self._documents: list[list[int]] | None = None

    def come_from(self, own: Tensor) -> bool:
        return own is self._own and _version_of(own) == self._version

    def documents(self) -> list[list[int]]:
        """For each row the lengths of its documents, or nothing if no row has several. It waits for the device once."""
        if self._documents is None:
            rows = self.whole.reshape(-1, self.whole.shape[-1])
            lengths = [_document_lengths(row) for row in rows.cpu()]
            self._documents = lengths if any(len(of_row) > 1 for of_row in lengths) else []
        return self._documents


class _WithHeadsPerKey:
    """An attention module as the core function should see it: with this rank's ratio of query heads to key heads."""

    def __init__(self, module: Any, ratio: int) -> None:
        self._module, self.num_key_value_groups = module, ratio

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _core_function(name: str) -> Attention:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if "eager" in name or name == "flex_attention":
        raise UnsupportedError(f'Sequence parallelism cannot use {name!r} attention. Use "sdpa" or flash attention.')
    if "/" in name:  # A kernel from the hub, which registers itself when it is loaded.
        from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

        lazy_import_flash_attention(name)
    if name not in ALL_ATTENTION_FUNCTIONS:
        raise ConfigError(f"transformers has no attention {name!r}. It has {ALL_ATTENTION_FUNCTIONS.valid_keys()}.")
    core = ALL_ATTENTION_FUNCTIONS[name]
    return core.core if isinstance(core, UlyssesSPAttentionHF) else core


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _document_lengths(positions: Tensor) -> list[int]:
    starts = torch.cat([torch.tensor([True]), positions.diff() != 1])
    # Padding has one position over and over. A run of it counts as one document, not as one for each token.
    is_alone = starts & torch.cat([starts[1:], torch.tensor([True])])
    starts[1:] &= ~(is_alone[1:] & is_alone[:-1])
    return [stop - start for start, stop in pairwise([*starts.nonzero().flatten().tolist(), len(positions)])]


def _by_document(attend: Callable[..., Tensor], documents: list[list[int]], *tensors: Tensor) -> Tensor:
    """Attention within each document, without a mask of the sequence's length squared."""
    rows = []
    for index, row in enumerate(zip(*(tensor.split(1) for tensor in tensors), strict=True)):
        lengths = documents[index % len(documents)]  # One row of positions may stand for the whole batch.
        parts = zip(*(tensor.split(lengths, 2) for tensor in row), strict=True)
        rows.append(torch.cat([attend(*part) for part in parts], 1))
    return torch.cat(rows)


def _window_mask(query: Tensor, window: int | None) -> Tensor | None:
    length = query.shape[2]
    if window is None or length <= window:
        return None
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=query.device).tril_().triu_(1 - window)
