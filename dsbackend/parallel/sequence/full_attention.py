"""Attention over a full sequence for transformers models, whose own mask covers only one rank's tokens.

The mask is rebuilt from the gathered positions and padding. A mask of the sequence's length squared would undo the
memory that sequence parallelism saves, so packed documents and padded ends are cut apart and attended without one.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.distributed.group import Group
from dsbackend.parallel.collectives import all_gather
from dsbackend.parallel.sequence.block_kernels import Scores
from dsbackend.parallel.sequence.ring import Visibility

Attention = Callable[..., tuple[Tensor, Any]]
WINDOW = "_ds_sliding_window"  # On an attention module whose window is only in its mask, and not among its arguments.
MASKS_DOCUMENTS = "_ds_masks_documents"  # On an attention module: whether its mask keeps packed documents apart.
SINKS = "s_aux"  # The argument with a logit for each head, as in gpt-oss.


class FullSequence:
    """The positions and the padding of all ranks' tokens.

    Making one waits for the device. Everything is worked out then, so that a compiled layer only reads attributes.
    """

    def __init__(self, positions: Tensor, is_real: Tensor | None, num_ranks: int) -> None:
        """`is_real` is the 2D attention mask as booleans, or None if the model was given none."""
        self.positions = positions
        self.is_real = is_real
        self.is_mask_checked = False
        self.is_text_only = False  # Whether the model got no input that could change its mask, such as image tokens.
        rows = positions.flatten(0, -2).cpu()
        firsts = rows.unflatten(-1, (num_ranks, -1))[..., 0]
        # Each rank has masked samples of its own in an evaluation whose loader splits nothing.
        self.has_separate_samples = is_real is not None and bool((firsts == firsts[:, :1]).all())
        on_host = None if is_real is None else is_real.cpu()
        self.padding_mask = None if on_host is None or on_host.all() else on_host
        # Each row's document lengths. Positions that start again mark no documents in a padded batch.
        self.documents = [] if self.padding_mask is not None else [_document_lengths(row) for row in rows]
        self.is_packed = any(len(lengths) > 1 for lengths in self.documents)
        self.spans = _spans_of_keys(self.padding_mask, rows.shape[1])
        self.spans_of_documents = _spans_of_documents(self.documents) if self.is_packed else self.spans

    @classmethod
    def gather(cls, positions: Tensor, is_real: Tensor | None, group: Group) -> "FullSequence":
        full_mask = None if is_real is None else all_gather(is_real.to(positions.device, torch.uint8), -1, group).bool()
        return cls(all_gather(positions, -1, group), full_mask, group.size)


class MaskedAttention:
    """One call of a transformers attention function, on (batch, heads, full sequence, size) tensors."""

    def __init__(self, core: Attention, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """`name` is that of `core` in transformers."""
        self._core = core
        self._module = module
        self._args = args
        self.kwargs = kwargs
        self.is_flash = name not in ("sdpa", "eager")
        is_causal = kwargs.get("is_causal")
        self.is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        self.window: int | None = getattr(module, WINDOW, kwargs.get("sliding_window"))
        self.softcap = 0.0 if name == "sdpa" else kwargs.get("softcap") or 0.0
        self.sinks: Tensor | None = kwargs.get(SINKS)

    def scores(self, head_size: int) -> Scores:
        scale = self.kwargs.get("scaling") or head_size**-0.5
        return Scores(float(scale), float(self.softcap), float(self.kwargs.get("dropout") or 0))

    def visibility(self, sequence: FullSequence) -> Visibility:
        spans = sequence.spans_of_documents if self._has_documents(sequence) else sequence.spans
        return Visibility(spans, self.is_causal, self.window)

    def is_plain(self, sequence: FullSequence) -> bool:
        """Whether it has neither padding nor documents."""
        return sequence.padding_mask is None and not self._has_documents(sequence)

    def has_window(self, length: int) -> bool:
        return self.window is not None and length > self.window

    def _has_documents(self, sequence: FullSequence) -> bool:
        """Flash attention finds them by itself. The others get them in a mask, if the batch has none."""
        is_in_mask = getattr(self._module, MASKS_DOCUMENTS, self.is_causal) and sequence.is_real is None
        return sequence.is_packed and (self.is_flash or is_in_mask)

    def flash(self, sequence: FullSequence, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Flash attention finds documents and windows by itself, and takes the padding as it is."""
        return self._attend(query, key, value, None if sequence.padding_mask is None else sequence.is_real)

    def sdpa(self, sequence: FullSequence, *qkv: Tensor) -> Tensor:
        if self.is_plain(sequence):
            return self._masked(*qkv)
        rows = zip(*(tensor.split(1) for tensor in qkv), strict=True)
        if sequence.padding_mask is not None:
            return torch.cat([self._padded(mask, *row) for mask, row in zip(sequence.padding_mask, rows, strict=True)])
        outputs = []
        for index, row in enumerate(rows):
            lengths = sequence.documents[index % len(sequence.documents)]  # One row may stand for the whole batch.
            documents = zip(*(tensor.split(lengths, 2) for tensor in row), strict=True)
            outputs.append(torch.cat([self._masked(*document) for document in documents], 1))
        return torch.cat(outputs)

    def _padded(self, is_real: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One row. A padding token also gets the output that it has in one process, since it may have a label."""
        real = is_real.nonzero().flatten().tolist()
        is_one_run = real and real[-1] - real[0] + 1 == len(real)
        if not (is_one_run and self.is_causal) or self.has_window(query.shape[2]):
            return self._masked(query, key, value, is_real.to(query.device))
        start, stop = real[0], real[-1] + 1
        key, value = key[:, :, start:stop], value[:, :, start:stop]
        middle = self._attend(query[:, :, start:stop], key, value, None)
        parts = [middle.new_zeros(1, start, *middle.shape[2:]), middle]  # Padding on the left sees no key.
        if stop < query.shape[2]:  # Padding on the right sees every real key.
            parts.append(
                self._attend(query[:, :, stop:], key, value, query.new_ones(1, 1, 1, len(real), dtype=torch.bool))
            )
        return torch.cat(parts, 1)

    def _masked(self, query: Tensor, key: Tensor, value: Tensor, is_real: Tensor | None = None) -> Tensor:
        has_window = self.has_window(query.shape[2])
        if is_real is None and not has_window:
            return self._attend(query, key, value, None)
        length = query.shape[2]
        mask = query.new_ones(1, 1, length if self.is_causal or has_window else 1, length, dtype=torch.bool)
        if self.is_causal:
            mask.tril_()
        if self.window and has_window:
            mask.triu_(1 - self.window).tril_(self.window - 1)
        return self._attend(query, key, value, mask if is_real is None else mask.logical_and_(is_real))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        module = _WithHeadsPerKey(self._module, query.shape[1] // key.shape[1])
        return self._core(module, query, key, value, mask, *self._args, **self.kwargs)[0]


class _WithHeadsPerKey:
    """An attention module as the core function should see it: with this rank's ratio of query heads to key heads."""

    def __init__(self, module: nn.Module, ratio: int) -> None:
        self._module = module
        self.num_key_value_groups = ratio

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def unread_mask(batch_size: int, length: int, device: torch.device) -> Tensor:
    """A model hands a 4D mask to its attention as it is, and so builds none of a rank's tokens squared."""
    return torch.ones((), dtype=torch.bool, device=device).expand(batch_size, 1, length, length)


def _spans_of_keys(is_real: Tensor | None, length: int) -> Tensor:
    """See `Visibility`. Every token, padding too, may see each run of real ones."""
    if is_real is None:
        return torch.tensor([[0, 0, length, 0, length]], device="cpu")
    edges = F.pad(is_real.int(), (1, 1)).diff().nonzero().reshape(-1, 4).tolist()
    spans = [[row, 0, length, start, stop] for row, start, _, stop in edges]
    return torch.tensor([*spans, [len(is_real) - 1, 0, 0, 0, 0]], device="cpu")  # The last row may be all padding.


def _spans_of_documents(documents: list[list[int]]) -> Tensor:
    spans = [
        [row, *ends, *ends] for row, lengths in enumerate(documents) for ends in pairwise([0, *accumulate(lengths)])
    ]
    return torch.tensor(spans, device="cpu")


def _document_lengths(positions: Tensor) -> list[int]:
    starts = torch.cat([positions.new_ones(1, dtype=torch.bool), positions.diff() != 1])
    # Padding has one position over and over. A run of it counts as one document, not as one for each token.
    is_alone = starts & torch.cat([starts[1:], positions.new_ones(1, dtype=torch.bool)])
    starts[1:] &= ~(is_alone[1:] & is_alone[:-1])
    return [stop - start for start, stop in pairwise([*starts.nonzero().flatten().tolist(), len(positions)])]
