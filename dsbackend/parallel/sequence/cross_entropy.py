"""DeepSpeed's cross-entropy for logits that are split along the vocabulary, the sequence (dimension 0), or both."""

from torch import Tensor
from torch.distributed import ProcessGroup

from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.parallel import collectives
from dsbackend.parallel.tensor.losses import check_reduction, class_counts, token_losses


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    tp_group: ProcessGroup | None = None,
    sp_group: ProcessGroup | None = None,
    vocab_start_index: int | None = None,
    vocab_end_index: int | None = None,
    global_vocab_size: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    gather_sequence_loss: bool = False,
    backend: str = "torch",
) -> Tensor:
    """A sum or mean is over the full sequence, and each rank's gradient is that of its own tokens.

    The ranks hold the vocabulary in their order. The three arguments that describe it are checked against that.
    """
    check_reduction(reduction)
    if backend != "torch":
        raise UnsupportedError(f'backend is {backend!r}, but dsbackend has only "torch". Leave it out.')
    _check_gathering(gather_sequence_loss, reduction, sp_group)
    tensor, sequence = (Group(group, target.device) if group else None for group in (tp_group, sp_group))
    sizes = class_counts(vocab_parallel_logits, tensor)
    rank = tensor.rank if tensor else 0
    given = (vocab_start_index, vocab_end_index, global_vocab_size)
    found = (sum(sizes[:rank]), sum(sizes[: rank + 1]), sum(sizes))
    if any(number not in (None, expected) for number, expected in zip(given, found, strict=True)):
        raise ConfigError(
            f"The vocabulary's start, end and size are given as {given}, but the logits make them {found}."
        )

    losses = token_losses(vocab_parallel_logits, target, tensor, sizes, ignore_index)
    if reduction == "none":
        return collectives.gather_for_own_use(losses, 0, sequence) if sequence and gather_sequence_loss else losses
    total, count = losses.sum(), (target != ignore_index).sum().float()
    if sequence:
        total, count = collectives.sum_over(total, sequence), collectives.sum_over(count, sequence)
    return total if reduction == "sum" else total / count.clamp(min=1)


def vocab_sequence_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    sp_group: ProcessGroup,
    tp_group: ProcessGroup | None = None,
    vocab_start_index: int | None = None,
    vocab_end_index: int | None = None,
    ignore_index: int = -100,
    reduction: str = "none",
    gather_sequence_loss: bool = True,
    backend: str = "torch",
) -> Tensor:
    """By default every token's loss on every rank, for a reduction that is the same on all of them."""
    _check_gathering(gather_sequence_loss, reduction, sp_group)
    vocabulary = (vocab_start_index, vocab_end_index, None)
    losses = vocab_parallel_cross_entropy(
        vocab_parallel_logits, target, tp_group, sp_group, *vocabulary, ignore_index, reduction, backend=backend
    )
    return collectives.gather_along(losses, 0, Group(sp_group, target.device)) if gather_sequence_loss else losses


def _check_gathering(gather_sequence_loss: bool, reduction: str, sp_group: ProcessGroup | None) -> None:
    if gather_sequence_loss and (reduction != "none" or sp_group is None):
        raise ConfigError('gather_sequence_loss needs reduction="none" and an sp_group.')
