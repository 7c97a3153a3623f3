"""Attention over a full sequence for transformers models, whose own mask covers only one rank's tokens.

The mask is rebuilt from the gathered positions and padding. A mask of the sequence's length squared would undo the
memory that sequence parallelism saves, so packed documents and padded ends are cut apart and attended without one.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.distributed.group import Group
from dsbackend.parallel.collectives import all_gather

Attention = Callable[..., tuple[Tensor, Any]]
WINDOW = "_ds_sliding_window"  # On an attention module whose window is only in its mask, and not among its arguments.


class FullSequence:
    """The positions and the padding of all ranks' tokens. The properties wait for the device, each once."""

    def __init__(self, positions: Tensor, is_real: Tensor | None, num_ranks: int) -> None:
        """`is_real` is the 2D attention mask as booleans, or None if the model was given none."""
        self.positions = positions
        self.is_real = is_real
        self.is_mask_checked = False
        self._num_ranks = num_ranks

    @classmethod
    def gather(cls, positions: Tensor, is_real: Tensor | None, group: Group) -> "FullSequence":
        full_mask = None if is_real is None else all_gather(is_real.to(positions.device, torch.uint8), -1, group).bool()
        return cls(all_gather(positions, -1, group), full_mask, group.size)

    @cached_property
    def has_separate_samples(self) -> bool:
        """Whether each rank has masked samples of its own, as in an evaluation whose loader splits nothing."""
        if self.is_real is None:
            return False
        first_positions = self.positions.unflatten(-1, (self._num_ranks, -1))[..., 0]
        return bool((first_positions == first_positions[..., :1]).all())

    @cached_property
    def padding_mask(self) -> Tensor | None:
        """`is_real` on the host, or None if no token is padding."""
        is_real = None if self.is_real is None else self.is_real.cpu()
        return None if is_real is None or is_real.all() else is_real

    @cached_property
    def documents(self) -> list[list[int]]:
        """Each row's document lengths, or nothing if no row has several.

        As in transformers, positions that start again mark documents only where no attention mask is given.
        """
        if self.is_real is not None:
            return []
        lengths = [_document_lengths(row) for row in self.positions.flatten(0, -2).cpu()]
        return lengths if any(len(of_row) > 1 for of_row in lengths) else []


class MaskedAttention:
    """One call of a transformers attention function, on (batch, heads, full sequence, size) tensors."""

    def __init__(self, core: Attention, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._core = core
        self._module = module
        self._args = args
        self._kwargs = kwargs
        is_causal = kwargs.get("is_causal")
        self.is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        self.window: int | None = vars(module).get(WINDOW, kwargs.get("sliding_window"))

    def flash(self, sequence: FullSequence, *qkv: Tensor) -> Tensor:
        """Flash attention finds documents and windows by itself, and takes the padding as it is."""
        query, key, value = qkv
        return self._attend(query, key, value, None if sequence.padding_mask is None else sequence.is_real)

    def sdpa(self, sequence: FullSequence, *qkv: Tensor) -> Tensor:
        rows = zip(*(tensor.split(1) for tensor in qkv), strict=True)
        if sequence.padding_mask is not None:
            return torch.cat([self._padded(mask, *row) for mask, row in zip(sequence.padding_mask, rows, strict=True)])
        if not (self.is_causal and sequence.documents):
            return self._masked(*qkv)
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
        if not (is_one_run and self.is_causal) or self._has_window(query):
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
        has_window = self._has_window(query)
        if is_real is None and not has_window:
            return self._attend(query, key, value, None)
        length = query.shape[2]
        mask = query.new_ones(1, 1, length if self.is_causal or has_window else 1, length, dtype=torch.bool)
        if self.is_causal:
            mask.tril_()
        if self.window and has_window:
            mask.triu_(1 - self.window).tril_(self.window - 1)
        return self._attend(query, key, value, mask if is_real is None else mask.logical_and_(is_real))

    def _has_window(self, query: Tensor) -> bool:
        return self.window is not None and query.shape[2] > self.window

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        module = _WithHeadsPerKey(self._module, query.shape[1] // key.shape[1])
        return self._core(module, query, key, value, mask, *self._args, **self._kwargs)[0]


class _WithHeadsPerKey:
    """An attention module as the core function should see it: with this rank's ratio of query heads to key heads."""

    def __init__(self, module: nn.Module, ratio: int) -> None:
        self._module = module
        self.num_key_value_groups = ratio

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _document_lengths(positions: Tensor) -> list[int]:
    starts = torch.cat([torch.tensor([True]), positions.diff() != 1])
    # Padding has one position over and over. A run of it counts as one document, not as one for each token.
    is_alone = starts & torch.cat([starts[1:], torch.tensor([True])])
    starts[1:] &= ~(is_alone[1:] & is_alone[:-1])
    return [stop - start for start, stop in pairwise([*starts.nonzero().flatten().tolist(), len(positions)])]
