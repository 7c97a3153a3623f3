"""Puts the fused kernels into a model, in place.

A module is recognised by what the source of its `forward` computes, not by its name, so the many copies of Llama's
layers are all found and a look-alike that differs is left alone. It then gets a `forward` of its own. Its class, its
children and its parameters stay as they are.
"""

from collections import Counter
from collections.abc import Sequence

from torch import nn

from dsbackend.errors import ConfigError
from dsbackend.fused import feed_forward, language_model, losses, norms, rotary
from dsbackend.patching.replacement import has_foreign_forward, install

KERNELS = (
    "rms_norm",
    "layer_norm",
    "swiglu",
    "geglu",
    "bias_gelu",
    "bias_dropout_add",
    "rotary",
    "cross_entropy",
    "linear_cross_entropy",
)

# The first that recognises a module, with a kernel that was selected, replaces its forward.
_RECOGNISERS = (
    norms.recognise_layer_norm,
    norms.recognise_rms_norm,
    feed_forward.recognise_gated,
    feed_forward.recognise_gelu_chain,
    feed_forward.recognise_dropout_add,
    rotary.recognise_attention,
    language_model.recognise_language_model,
    losses.recognise_loss_module,
    losses.recognise_inline_loss,
)


def apply_fused_kernels(model: nn.Module, selection: bool | Sequence[str] = True) -> dict[str, int]:
    """Fuse what is recognised, and return how many modules now use each kernel. A second call changes nothing.

    It reads no parameter, so the model may be sharded or on the meta device.
    """
    selected = _selected(selection)
    counts: Counter[str] = Counter()
    for module in model.modules() if selected else ():
        if "cross_entropy" in selected and losses.replace_loss_function(module):
            counts["cross_entropy"] += 1
        if has_foreign_forward(module):
            continue
        for recognise in _RECOGNISERS:
            replacement = recognise(module)
            if replacement is not None and replacement.kernel in selected:
                install(module, replacement)
                counts[replacement.kernel] += 1
                break
    return {kernel: counts[kernel] for kernel in KERNELS if kernel in counts}


def _selected(selection: bool | Sequence[str]) -> Sequence[str]:
    if isinstance(selection, bool):
        return KERNELS if selection else ()
    names = [selection] if isinstance(selection, str) else list(selection)
    if unknown := [name for name in names if name not in KERNELS]:
        raise ConfigError(
            f"dsbackend.fused_kernels names {', '.join(map(repr, unknown))}, but the kernels that can be put into a "
            f"model are {', '.join(KERNELS)}. Choose from these, or set it to true for all."
        )
    return names
