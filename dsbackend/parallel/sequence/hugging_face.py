"""Ulysses and ring attention for transformers models, as Accelerate and the Trainer turn it on."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import compiler_disabled
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.parallel.mpu import ModelParallelUnit, initialize_model_parallel
from dsbackend.parallel.sequence.full_attention import SINKS, Attention, FullSequence, MaskedAttention
from dsbackend.parallel.sequence.layer import to_heads, to_sequence
from dsbackend.parallel.sequence.ring import choose_ring_size, own_heads, register_flop_formulas, ring_attention
from dsbackend.parallel.traceable import make_traceable
from dsbackend.patching.transformers import (
    IS_SPLIT,
    attention_implementation,
    eager_attention,
    head_counts,
    is_portable,
    supports_sdpa,
)

# An attribute of the `position_ids` of a model that `initialize` has prepared, or else a keyword for its attention.
FULL_SEQUENCE = "_ds_full_sequence"
# In any other kind of layer, tokens meet outside the attention function or by a mask that it is not told of.
_LAYER_TYPES = {"full_attention", "sliding_attention", "attention", "moe", "dense", "sparse"}


class UlyssesSPAttentionHF:
    """Replaces one of transformers' attention functions, for every model in the process.

    It is not limited to one model, because another that gets the same split batches, such as a reference model, would
    silently attend within each rank's part. Make one with `register_with_transformers`.

    Args:
        name: That of the attention function which it replaces: "sdpa", "eager" or a flash attention.
        group: The ranks that share each sequence.
        model_type: That of the text model. Other towers, such as a vision encoder, are left alone.
        disable_in_eval: Whether modules in eval mode attend within their own rank's tokens.
    """

    def __init__(self, name: str, group: Group, model_type: str, disable_in_eval: bool = False) -> None:
        register_flop_formulas()
        self.name = name
        self.core = core_function(name)
        self.group = make_traceable(group)
        self.model_type = model_type
        self._disable_in_eval = disable_in_eval
        # `initialize` sets these.
        self.ring_size: int | None = None
        self.is_for_every_model = True
        self.is_model_gathered = False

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
            core_attn_implementation: "sdpa", "eager" or a flash attention. It must be the one that the model uses,
                except that "sdpa" also stands for "eager" in a model that has no "sdpa".
            sequence_parallel_size: The number of ranks that share each sequence. It need not divide the heads.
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

        config = getattr(model_name_or_path, "config", None)
        if config is None:
            config = AutoConfig.from_pretrained(model_name_or_path)
        elif (core_attn_implementation, attention_implementation(config)) == ("sdpa", "eager") and not supports_sdpa(
            model_name_or_path
        ):
            core_attn_implementation = "eager"  # Accelerate does not let its users say so.
        elif attention_implementation(config) not in (None, core_attn_implementation):
            raise ConfigError(
                f"core_attn_implementation is {core_attn_implementation!r}, but the model uses "
                f"{attention_implementation(config)!r}. Make them agree."
            )
        mpu = initialize_model_parallel(_accelerates_tensor_size(), sequence_parallel_size)
        length = seq_length or max_length
        if not seq_length_is_variable and (not length or length % sequence_parallel_size):
            raise ConfigError(
                f"seq_length is {length}. Unless seq_length_is_variable, it should be a multiple of "
                f"sequence_parallel_size, {sequence_parallel_size}."
            )
        cls(core_attn_implementation, mpu.mesh["sp"], config.get_text_config().model_type, disable_in_eval).install()
        return mpu

    def install(self) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        ALL_ATTENTION_FUNCTIONS[self.name] = self

    def is_active(self, module: nn.Module) -> bool:
        return module.training or not self._disable_in_eval

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        sequence, positions = kwargs.pop(FULL_SEQUENCE, None), kwargs.get("position_ids")
        if not self._is_split(module, has_positions=sequence is not None or positions is not None):
            return self.core(module, query, key, value, attention_mask, *args, **kwargs)
        if sequence is None:
            sequence = getattr(positions, FULL_SEQUENCE, None)
        if sequence is None:
            sequence = self._gather_sequence(module, positions, attention_mask, query)
        if sequence.has_separate_samples:
            return self.core(module, query, key, value, attention_mask, *args, **kwargs)

        attention = MaskedAttention(self.core, self.name, module, args, kwargs)
        if attention.is_causal and not (sequence.is_text_only and torch.compiler.is_compiling()):
            self._check_is_causal(sequence, attention_mask)
        ring_size = choose_ring_size(self.group.size, query.shape[1], key.shape[1], self.ring_size)
        tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if ring_size > 1 or self._prefers_blocks(attention, sequence, query):
            visibility, scores = attention.visibility(sequence), attention.scores(query.shape[-1])
            return ring_attention(*tensors, visibility, self.group, ring_size, scores, attention.sinks), None

        if positions is not None:
            attention.kwargs["position_ids"] = sequence.positions
        if attention.sinks is not None:
            attention.kwargs[SINKS] = own_heads(attention.sinks, self.group, ring_size)
        attend = attention.flash if attention.is_flash else attention.sdpa
        heads = [tensor.transpose(1, 2) for tensor in to_heads(*tensors, 1, self.group)]
        return to_sequence(attend(sequence, *heads), 1, self.group), None

    def _is_split(self, module: Any, has_positions: bool) -> bool:
        config, is_split = getattr(module, "config", None), getattr(module, IS_SPLIT, None)
        is_text_model = getattr(config, "model_type", self.model_type) == self.model_type
        if is_portable(config) or not self.is_active(module) or not (has_positions or is_text_model):
            return False
        if is_split is None and self.is_for_every_model and self.is_model_gathered and is_text_model:
            raise UsageError(
                f"Under sequence parallelism a {self.model_type} model must gather its inputs, and this one does not. "
                "Pass it to `initialize` too, with the same mpu."
            )
        return self.is_for_every_model if is_split is None else is_split

    def _prefers_blocks(self, attention: MaskedAttention, sequence: FullSequence, query: Tensor) -> bool:
        """Without a ring, the model's own function runs unless it would need a large mask or break a graph."""
        if self.name != "sdpa":
            return self.name == "eager"
        if attention.scores(query.shape[-1]).dropout:  # Only that function has it in a fused kernel.
            return False
        is_traced = torch.compiler.is_compiling() and not attention.is_plain(sequence)
        return is_traced or attention.has_window(query.shape[2] * self.group.size)

    @compiler_disabled
    def _check_is_causal(self, sequence: FullSequence, mask: Tensor | None) -> None:
        """Some inputs change the mask, as images do in Gemma 3. The check at start-up has seen only text."""
        if sequence.is_mask_checked:
            return
        sequence.is_mask_checked = True
        looks_ahead = mask is not None and mask.dim() == 4 and bool(is_seen(mask).triu(1).any())
        if control.all_reduce_flags(self.group, looks_ahead, 1, "the check of the attention mask"):
            raise UnsupportedError(
                "In this batch the attention_mask lets some tokens of a causal model see later ones, as an image's "
                "tokens do. Sequence parallelism cannot rebuild such a mask. Train on these batches without it."
            )

    @compiler_disabled
    def _gather_sequence(
        self, module: Any, positions: Tensor | None, mask: Tensor | None, query: Tensor
    ) -> FullSequence:
        """For a model that no engine has prepared. Its padding can only be read from the mask that each layer gets."""
        if positions is None:
            raise UsageError(
                f"Sequence parallelism needs `position_ids`, and {type(module).__name__} got none. Put them in each "
                "batch, before it is split."
            )
        is_real = query.new_ones(len(query), query.shape[2], dtype=torch.bool)
        if mask is not None:
            own = mask if mask.dim() == 2 else mask[:, 0].diagonal(dim1=-2, dim2=-1)  # A real token attends to itself.
            is_real &= is_seen(own)
        sequence = FullSequence.gather(positions, is_real, self.group)
        if sequence.padding_mask is None:
            sequence.is_real, sequence.has_separate_samples = None, False
        return sequence


def _accelerates_tensor_size() -> int:
    """With `autotp_size`, Accelerate gives so many neighbouring ranks the same batch. A sequence must span others."""
    accelerate = sys.modules.get("accelerate.state")
    state = accelerate.AcceleratorState() if accelerate and accelerate.is_initialized() else None
    mesh = getattr(state, "ds_device_mesh", None)
    return 1 if mesh is None else mesh.size()


def is_seen(mask: Tensor) -> Tensor:
    """A floating-point mask is added to the scores."""
    return mask == 0 if mask.is_floating_point() else mask.bool()


def why_not_split(text: Any) -> str | None:
    """What the config of a text model says against splitting its sequences."""
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES):
        return f"it has layers of the types {others}, which would not see the other ranks' tokens"
    return None if head_counts(text)[0] else "it has no attention"


def check_model_config(text: Any, degree: int) -> None:
    """Refuse a model whose activations would not be split over `degree` ranks. `text` is its text model's config."""
    if reason := why_not_split(text):
        raise UnsupportedError(
            f"A sequence-parallel degree of {degree} cannot split this {text.model_type} model, because {reason}. "
            "Train it without sequence parallelism."
        )


def core_function(name: str) -> Attention:
    """transformers' own attention function of this name."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if name == "eager":
        return eager_attention
    if "eager" in name or name == "flex_attention":
        raise UnsupportedError(f'Sequence parallelism cannot use {name!r} attention. Use "sdpa" or flash attention.')
    if "/" in name:  # A kernel from the hub, which registers itself when it is loaded.
        from transformers.modeling_flash_attention_utils import lazy_import_flash_attention

        lazy_import_flash_attention(name)
    if name not in ALL_ATTENTION_FUNCTIONS:
        raise ConfigError(f"transformers has no attention {name!r}. It has {ALL_ATTENTION_FUNCTIONS.valid_keys()}.")
    core = ALL_ATTENTION_FUNCTIONS[name]
    return core.core if isinstance(core, UlyssesSPAttentionHF) else core
