"""Tensor-parallel layers for hand-written models. In a job without a tensor-parallel group they are plain layers.

Each draws the full weight as torch's own layer would and keeps its shard, so one seed gives one model at any degree.

With `sequence_dim`, the activations between a row layer and the next column layer (norms, dropout, residuals) are
sharded along that dimension, as in Megatron's sequence parallelism. Pass the modules there to `mark_sequence_sharded`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError
from dsbackend.parallel import collectives
from dsbackend.parallel.groups import job_mesh, tensor_group
from dsbackend.parallel.linear import column_linear, plain_linear, reduce_terms, row_linear
from dsbackend.parallel.tensor.shards import local_shard, record_ranks, record_spec
from dsbackend.sharding.dims import check_degree
from dsbackend.sharding.layout import part_sizes
from dsbackend.sharding.spec import Partial, Shard, ShardingSpec, spec_of
from dsbackend.zero.init import init_paused

AnyModule = TypeVar("AnyModule", bound=nn.Module)
Initializer = Callable[[Tensor], Any]


class ParallelLayer(nn.Module):
    def __init__(self, sequence_dim: int | None) -> None:
        super().__init__()
        self.group = tensor_group()
        self.sequence_dim = sequence_dim
        if self.group:
            record_ranks(self, self.group)

    def _register_shard(self, name: str, full: Tensor | None, dim: int | None, sections: Sequence[int] = ()) -> None:
        """Register this rank's shard of `full` along `dim`, or all of it."""
        if full is None or dim is None or self.group is None:
            self.register_parameter(name, None if full is None else nn.Parameter(full.detach()))
            return
        if full.shape[dim] < self.group.size:
            raise ConfigError(
                f"{type(self).__name__} cannot share {full.shape[dim]} features among {self.group.size} ranks. "
                f"Use a tensor-parallel degree of at most {full.shape[dim]}."
            )
        spec = ShardingSpec(None, tuple(full.shape), {"tp": Shard(dim, tuple(sections))})
        self.register_parameter(name, nn.Parameter(local_shard(full.detach(), spec, job_mesh())))
        record_spec(self, name, spec)


class ColumnParallelLinear(ParallelLayer):
    """A linear layer whose outputs are sharded over the tensor-parallel ranks.

    Args:
        in_features: The size of the full input.
        out_features: The size of the full output.
        bias: Whether the layer has a bias.
        gather_output: Whether to all-gather the output, so that every rank has all of it.
        sections: The sizes of a fused weight's parts, such as queries, keys and values. Each is sharded by itself.
        head_size: If given, a degree that would cut through a head is refused.
        sequence_dim: The dimension along which the input is sharded, under Megatron's sequence parallelism.
        init_method: Called on the full weight to initialize it. The default is that of torch's layer.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        sections: Sequence[int] = (),
        head_size: int | None = None,
        sequence_dim: int | None = None,
        init_method: Initializer | None = None,
    ) -> None:
        super().__init__(sequence_dim)
        self.in_features, self.out_features = in_features, out_features
        self.gather_output = gather_output
        if sections and sum(sections) != out_features:
            raise ConfigError(f"The sections {list(sections)} do not add up to out_features, {out_features}.")
        for section in sections or [out_features]:
            if head_size and section % head_size:
                raise ConfigError(f"{section} features are not a whole number of heads of size {head_size}.")
            if head_size and self.group:
                check_degree("The tensor-parallel degree", self.group.size, section // head_size, "heads")
        full = _drawn(lambda: nn.Linear(in_features, out_features, bias), init_method)
        sections = () if gather_output else sections
        self._register_shard("weight", full.weight, 0, sections)
        self._register_shard("bias", full.bias, 0, sections)

    def forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return plain_linear(self, x)
        output = column_linear(self, x, self.group, self.sequence_dim)
        if not self.gather_output:
            return output
        return collectives.gather_along(output, -1, self.group, part_sizes(self.out_features, self.group.size))


class RowParallelLinear(ParallelLayer):
    """A linear layer whose inputs are sharded, as a column layer leaves them. It sums its output over the ranks.

    Args:
        in_features: The size of the full input.
        out_features: The size of the full output.
        bias: Whether the layer has a bias.
        input_is_parallel: If False, the layer takes the full input and picks its own shard.
        sequence_dim: The dimension along which the output is sharded, under Megatron's sequence parallelism.
        init_method: Called on the full weight to initialize it. The default is that of torch's layer.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        input_is_parallel: bool = True,
        sequence_dim: int | None = None,
        init_method: Initializer | None = None,
    ) -> None:
        super().__init__(sequence_dim)
        self.in_features, self.out_features = in_features, out_features
        self.input_is_parallel = input_is_parallel
        full = _drawn(lambda: nn.Linear(in_features, out_features, bias), init_method)
        self._register_shard("weight", full.weight, 1)
        self._register_shard("bias", full.bias, None)
        if sequence_dim is not None:
            mark_sequence_sharded(self)

    def forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return plain_linear(self, x)
        input_sizes = None if self.input_is_parallel else part_sizes(self.in_features, self.group.size)
        return row_linear(self, x, self.group, self.sequence_dim, input_sizes)


class VocabParallelEmbedding(ParallelLayer):
    """An embedding whose rows are sharded over the ranks. A `ColumnParallelLinear` to the vocabulary may share them.

    Args:
        num_embeddings: The size of the full vocabulary.
        embedding_dim: The size of each embedding.
        sequence_dim: The dimension along which the output is sharded, under Megatron's sequence parallelism.
        init_method: Called on the full weight to initialize it. The default is that of torch's layer.
    """

    weight: nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        sequence_dim: int | None = None,
        init_method: Initializer | None = None,
    ) -> None:
        super().__init__(sequence_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self._register_shard(
            "weight", _drawn(lambda: nn.Embedding(num_embeddings, embedding_dim), init_method).weight, 0
        )

    def forward(self, ids: Tensor) -> Tensor:
        if self.group is None:
            return F.embedding(ids, self.weight)
        terms = local_rows(lambda local: F.embedding(local, self.weight), ids, self.num_embeddings, self.group)
        return reduce_terms(terms, self.group, self.sequence_dim)


def local_rows(look_up: Callable[[Tensor], Tensor], ids: Tensor, vocabulary_size: int, group: Group) -> Tensor:
    """The embeddings of the ids that lie in this rank's shard of the vocabulary, and zeros for the others."""
    sizes = part_sizes(vocabulary_size, group.size)
    own = ids - sum(sizes[: group.rank])
    is_foreign = (own < 0) | (own >= sizes[group.rank])
    # An id outside the full vocabulary stays outside every shard, so that the look-up fails on every rank.
    own = torch.where((ids < 0) | (ids >= vocabulary_size), ids, own.masked_fill(is_foreign, 0))
    return look_up(own).masked_fill(is_foreign.unsqueeze(-1), 0)


def mark_sequence_sharded(module: AnyModule) -> AnyModule:
    """Declare that each tensor-parallel rank runs a module on its own shard of the sequence.

    Args:
        module: The gradients of its replicated parameters will be summed over those ranks.

    Returns:
        The same module.
    """
    group = tensor_group()
    for inner in module.modules():
        for name, param in inner.named_parameters(recurse=False):
            if group and not (spec := spec_of(param)).is_tensor_parallel:
                record_spec(inner, name, spec.placed("tp", Partial()))
    return module


def split_sequence(tensor: Tensor, dim: int) -> Tensor:
    """Enter the sequence-sharded form.

    Args:
        tensor: A tensor that is replicated on the tensor-parallel ranks.
        dim: Its sequence dimension, whose size the degree must divide.

    Returns:
        This rank's shard.
    """
    group = tensor_group()
    return collectives.split_along(tensor, dim, group) if group else tensor


def gather_sequence(tensor: Tensor, dim: int) -> Tensor:
    """Leave the sequence-sharded form, for code that is the same on every tensor-parallel rank.

    Args:
        tensor: This rank's shard.
        dim: Its sequence dimension.

    Returns:
        The full sequence.
    """
    group = tensor_group()
    return collectives.gather_along(tensor, dim, group) if group else tensor


def _drawn(build: Callable[[], Any], init_method: Initializer | None) -> Any:
    with init_paused(), torch.no_grad():
        layer = build()
        if init_method:
            init_method(layer.weight)
    return layer
