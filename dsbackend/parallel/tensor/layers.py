"""Tensor-parallel layers for hand-written models. On a job without a tensor-parallel group they are plain layers.

Each draws the whole weight as torch's own layer would and keeps its slice, so one seed gives one model at any degree.

With `sequence_dim`, what lies between a row layer and the next column layer (norms, dropout, residuals) is split along
that dimension, as in Megatron's sequence parallelism. Pass the modules there to `mark_sequence_sharded`.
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

    def _keep(self, name: str, whole: Tensor | None, dim: int | None, sections: Sequence[int] = ()) -> None:
        """Register this rank's slice of `whole` along `dim`, or all of it."""
        if whole is None or dim is None or self.group is None:
            self.register_parameter(name, None if whole is None else nn.Parameter(whole.detach()))
            return
        if whole.shape[dim] < self.group.size:
            raise ConfigError(
                f"{type(self).__name__} cannot share {whole.shape[dim]} features among {self.group.size} ranks. "
                f"Use a tensor-parallel degree of at most {whole.shape[dim]}."
            )
        spec = ShardingSpec(None, tuple(whole.shape), {"tp": Shard(dim, tuple(sections))})
        self.register_parameter(name, nn.Parameter(local_shard(whole.detach(), spec, job_mesh())))
        record_spec(self, name, spec)


class ColumnParallelLinear(ParallelLayer):
    """A linear layer whose outputs are split over the ranks, unless `gather_output`.

    `sections` gives the sizes of a fused weight's parts, such as queries, keys and values: each rank gets its share of
    each. With `head_size`, only whole heads are shared out.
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
        whole = _drawn(lambda: nn.Linear(in_features, out_features, bias), init_method)
        sections = () if gather_output else sections
        self._keep("weight", whole.weight, 0, sections)
        self._keep("bias", whole.bias, 0, sections)

    def forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return plain_linear(self, x)
        output = column_linear(self, x, self.group, self.sequence_dim)
        if not self.gather_output:
            return output
        return collectives.gather_along(output, -1, self.group, part_sizes(self.out_features, self.group.size))


class RowParallelLinear(ParallelLayer):
    """A linear layer whose inputs are split over the ranks, as a column layer leaves them. Its output is whole.

    If not `input_is_parallel`, it takes the whole input and picks its part.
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
        whole = _drawn(lambda: nn.Linear(in_features, out_features, bias), init_method)
        self._keep("weight", whole.weight, 1)
        self._keep("bias", whole.bias, None)
        if sequence_dim is not None:
            mark_sequence_sharded(self)

    def forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return plain_linear(self, x)
        input_sizes = None if self.input_is_parallel else part_sizes(self.in_features, self.group.size)
        return row_linear(self, x, self.group, self.sequence_dim, input_sizes)


class VocabParallelEmbedding(ParallelLayer):
    """An embedding whose rows are split over the ranks. A `ColumnParallelLinear` to the vocabulary may share them."""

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
        self._keep("weight", _drawn(lambda: nn.Embedding(num_embeddings, embedding_dim), init_method).weight, 0)

    def forward(self, ids: Tensor) -> Tensor:
        if self.group is None:
            return F.embedding(ids, self.weight)
        terms = local_rows(lambda local: F.embedding(local, self.weight), ids, self.num_embeddings, self.group)
        return reduce_terms(terms, self.group, self.sequence_dim)


def local_rows(look_up: Callable[[Tensor], Tensor], ids: Tensor, vocabulary_size: int, group: Group) -> Tensor:
    """The embeddings of the ids that lie in this rank's share of the vocabulary, and zeros for the others."""
    sizes = part_sizes(vocabulary_size, group.size)
    own = ids - sum(sizes[: group.rank])
    is_foreign = (own < 0) | (own >= sizes[group.rank])
    # An id outside the whole vocabulary stays outside every share, so that the look-up fails on every rank.
    own = torch.where((ids < 0) | (ids >= vocabulary_size), ids, own.masked_fill(is_foreign, 0))
    return look_up(own).masked_fill(is_foreign.unsqueeze(-1), 0)


def mark_sequence_sharded(module: AnyModule) -> AnyModule:
    """Declare that each tensor-parallel rank runs `module` on its own part of the sequence. Returns the module.

    The gradients of its parameters, other than slices, are then summed over those ranks.
    """
    group = tensor_group()
    for inner in module.modules():
        for name, param in inner.named_parameters(recurse=False):
            if group and not (spec := spec_of(param)).is_tensor_parallel:
                record_spec(inner, name, spec.placed("tp", Partial()))
    return module


def split_sequence(tensor: Tensor, dim: int) -> Tensor:
    """This tensor-parallel rank's part of a sequence that all of them hold."""
    group = tensor_group()
    return collectives.split_along(tensor, dim, group) if group else tensor


def gather_sequence(tensor: Tensor, dim: int) -> Tensor:
    """The whole sequence, for a use that is the same on every tensor-parallel rank."""
    group = tensor_group()
    return collectives.gather_along(tensor, dim, group) if group else tensor


def _drawn(build: Callable[[], Any], init_method: Initializer | None) -> Any:
    with init_paused(), torch.no_grad():
        layer = build()
        if init_method:
            init_method(layer.weight)
    return layer
