"""Ulysses attention for transformers models, as Accelerate and the Trainer turn it on."""

from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.mpu import ModelParallelUnit, initialize_model_parallel
from dsbackend.parallel.sequence.full_attention import Attention, FullSequence, MaskedAttention
from dsbackend.parallel.sequence.layer import check_heads, to_heads, to_sequence
from dsbackend.patching.transformers import attention_implementation

FULL_SEQUENCE = "_ds_full_sequence"  # On the `position_ids` of a model that `initialize` has prepared.
# In any other kind of layer, tokens meet outside the attention function or by a mask that it is not told of.
_LAYER_TYPES = {"full_attention", "sliding_attention", "attention", "moe", "dense", "sparse"}


class UlyssesSPAttentionHF:
    """Replaces one of transformers' attention functions, for every model in the process.

    It is not limited to one model, because another that gets the same split batches, such as a reference model, would
    silently attend within each rank's part. Make one with `register_with_transformers`.

    Args:
        core: The attention function that it replaces.
        is_sdpa: Whether that is "sdpa". Otherwise it is a flash attention.
        group: The ranks that share each sequence.
        model_type: That of the text model. Other towers, such as a vision encoder, are left alone.
        disable_in_eval: Whether modules in eval mode attend within their own rank's tokens.
    """

    def __init__(self, core: Attention, is_sdpa: bool, group: Group, model_type: str, disable_in_eval: bool) -> None:
        self.core = core
        self.group = group
        self.model_type = model_type
        self._is_sdpa = is_sdpa
        self._disable_in_eval = disable_in_eval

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
        """Turn on sequence parallelism for transformers models. Every rank calls it, before `initialize`.

        Args:
            model_name_or_path: The model, or where to load its config from.
            core_attn_implementation: "sdpa" or a flash attention. It must be the one that the model uses.
            sequence_parallel_size: The number of ranks that share each sequence.
            micro_batch_size: Not needed, since batches may have any size.
            seq_length: The length of every sequence, if it is fixed.
            seq_length_is_variable: If False, `seq_length` is checked against the number of ranks.
            disable_in_eval: Whether each rank has full sequences of its own in eval mode.
            max_length: An older name of `seq_length`.

        Returns:
            The mpu for `initialize`, or None for a size of 1.
        """
        if sequence_parallel_size == 1:
            return None
        from transformers import AutoConfig
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        config = getattr(model_name_or_path, "config", None)
        if config is None:
            config = AutoConfig.from_pretrained(model_name_or_path)
        elif attention_implementation(config) not in (None, core_attn_implementation):
            raise ConfigError(
                f"core_attn_implementation is {core_attn_implementation!r}, but the model uses "
                f"{attention_implementation(config)!r}. Make them agree."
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

    def is_active(self, module: nn.Module) -> bool:
        return module.training or not self._disable_in_eval

    @torch.compiler.disable
    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        positions = kwargs.get("position_ids")
        model_type = getattr(getattr(module, "config", None), "model_type", self.model_type)
        is_other_tower = positions is None and model_type != self.model_type
        if is_other_tower or not self.is_active(module):
            return self.core(module, query, key, value, attention_mask, *args, **kwargs)
        if positions is None:
            raise UsageError(
                f"Sequence parallelism needs `position_ids`, and {type(module).__name__} got none. Put them in each "
                "batch, before it is split."
            )
        sequence = getattr(positions, FULL_SEQUENCE, None) or self._gather_sequence(positions, attention_mask, query)
        if sequence.has_separate_samples:
            return self.core(module, query, key, value, attention_mask, *args, **kwargs)

        tensors = to_heads(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), 1, self.group)
        attention = MaskedAttention(self.core, module, args, kwargs | {"position_ids": sequence.positions})
        if attention.is_causal and not sequence.is_mask_checked:
            sequence.is_mask_checked = True
            self._check_is_causal(attention_mask)
        attend = attention.sdpa if self._is_sdpa else attention.flash
        return to_sequence(attend(sequence, *(tensor.transpose(1, 2) for tensor in tensors)), 1, self.group), None

    def _check_is_causal(self, mask: Tensor | None) -> None:
        """Some inputs change the mask, as images do in Gemma 3. The check at start-up has seen only text."""
        looks_ahead = mask is not None and mask.dim() == 4 and mask.dtype == torch.bool and bool(mask.triu(1).any())
        if control.all_reduce_flags(self.group, looks_ahead, 1, "the check of the attention mask"):
            raise UnsupportedError(
                "In this batch the attention_mask lets some tokens of a causal model see later ones, as an image's "
                "tokens do. Sequence parallelism cannot rebuild such a mask. Train on these batches without it."
            )

    def _gather_sequence(self, positions: Tensor, mask: Tensor | None, query: Tensor) -> FullSequence:
        """For a model that no engine has prepared. Its padding can only be read from the mask that each layer gets."""
        is_real = query.new_ones(len(query), query.shape[2], dtype=torch.bool)
        if mask is not None:
            own = mask if mask.dim() == 2 else mask[:, 0].diagonal(dim1=-2, dim2=-1)  # A real token attends to itself.
            is_real &= own == 0 if own.is_floating_point() else own != 0
        sequence = FullSequence.gather(positions, is_real, self.group)
        if sequence.padding_mask is None:
            sequence.is_real = None
        return sequence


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
