"""Tensor-parallel layers for hand-written models. In a job without a tensor-parallel group they are plain layers.

Each draws the full weight as torch's own layer would and keeps its shard, so one seed gives one model at any degree.

With `sequence_dim`, the activations between a row layer and the next column layer (norms, dropout, residuals) are
sharded along that dimension, as in Megatron's sequence parallelism. Pass the modules there to `mark_sequence_sharded`.
grid.py says how the layers work in each mode.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.parallel.groups import job_mesh, tensor_group
from dsbackend.parallel.linear import Exchanges, linear
from dsbackend.parallel.tensor.grid import batch_dim_of, current_grid, sequence_first_layers
from dsbackend.parallel.tensor.losses import class_counts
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
        self.grid = current_grid()
        self.sequence_dim = sequence_dim
        self._token_dim, self._batch_dim = self.grid.token_dim(sequence_dim), batch_dim_of(sequence_dim)
        if self.group:
            record_ranks(self, self.group)
        if sequence_dim == 0 and not self.grid.is_1d:
            sequence_first_layers.add(self)

    def _register_shard(self, name: str, full: Tensor | None, spec: ShardingSpec) -> None:
        """Register this rank's part of `full`."""
        if full is None or not spec.placements:
            self.register_parameter(name, None if full is None else nn.Parameter(full.detach()))
            return
        mesh = job_mesh()
        for dim, size in enumerate(full.shape):
            if size < (parts := prod(mesh[axis].size for axis, shard in spec.shards.items() if shard.dim == dim)):
                raise ConfigError(
                    f"{type(self).__name__} cannot share {size} features among {parts} ranks. "
                    f"Use a tensor-parallel degree of at most {size}."
                )
        self.register_parameter(name, nn.Parameter(local_shard(full.detach(), spec, mesh)))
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
        grid = self.grid
        if sections and sum(sections) != out_features:
            raise ConfigError(f"The sections {list(sections)} do not add up to out_features, {out_features}.")
        for section in sections or [out_features]:
            if head_size and section % head_size:
                raise ConfigError(f"{section} features are not a whole number of heads of size {head_size}.")
            if head_size:
                subject = "The tensor-parallel degree" if grid.is_1d else "The side of the tensor-parallel grid"
                check_degree(subject, grid.rows.size, section // head_size, "heads")
        full = _drawn(lambda: nn.Linear(in_features, out_features, bias), init_method)
        outputs = Shard(0, () if gather_output else tuple(sections))
        self._register_shard("weight", full.weight, grid.weight_spec((out_features, in_features), outputs))
        self._register_shard("bias", full.bias, grid.spec((out_features,), Partial(), outputs, Partial()))
        self._exchanges = Exchanges(
            grid.rows.exchange(self._token_dim),
            grid.columns.exchange(self._batch_dim),
            grid.weight_exchange(1, in_features),
        )

    def forward(self, x: Tensor) -> Tensor:
        output = linear(self, x, self.bias, self._exchanges)
        if not self.gather_output:
            return output
        output = self.grid.rows.gather(output, -1, part_sizes(self.out_features, self.grid.rows.size))
        return self.grid.gather_batch(output, self._batch_dim)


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
        grid = self.grid
        self._register_shard("weight", full.weight, grid.weight_spec((out_features, in_features), Shard(1)))
        self._register_shard("bias", full.bias, grid.hidden_spec(out_features, sequence_dim))
        self._exchanges = Exchanges(
            grid.columns.exchange(self._batch_dim),
            grid.rows.exchange(self._token_dim),
            grid.weight_exchange(0, out_features),
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.input_is_parallel:
            x = self.grid.split_batch(x, self._batch_dim)
            x = self.grid.rows.split(x, -1, part_sizes(self.in_features, self.grid.rows.size))
        return linear(self, x, self.bias, self._exchanges)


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
        full = _drawn(lambda: nn.Embedding(num_embeddings, embedding_dim), init_method).weight
        self._register_shard("weight", full, self.grid.weight_spec(full.shape, Shard(0)))

    def forward(self, ids: Tensor) -> Tensor:
        self.grid.check_batch(ids, self._batch_dim)
        can_check = ids.is_cpu and not torch.compiler.is_compiling()
        if self.grid.depth.group and can_check and len(wrong := ids[(ids < 0) | (ids >= self.num_embeddings)]):
            # The look-up would fail only at the depth that has this sample, and leave the others waiting.
            raise IndexError(f"The id {int(wrong[0])} is outside the {self.num_embeddings} embeddings.")
        ids = self.grid.depth.split(ids, self._batch_dim)
        weights = self.grid.weight_exchange(1, self.embedding_dim)
        table = self.weight if weights is None else weights.gather(self.weight)
        if (rows := self.grid.rows.exchange(self._token_dim)) is None:
            return F.embedding(ids, table)
        return rows.reduce(local_rows(lambda local: F.embedding(local, table), ids, self.num_embeddings, rows.group))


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
    grid = current_grid()
    for inner in module.modules():
        for name, param in inner.named_parameters(recurse=False):
            if tensor_group() and not (spec := spec_of(param)).is_tensor_parallel:
                if grid.columns.group:
                    raise UnsupportedError(
                        f"On a grid the hidden states' features are sharded too, so {type(inner).__name__} cannot run "
                        "on them. Use ParallelLayerNorm or ParallelRMSNorm, or call gather_hidden before it."
                    )
                for axis in (grid.rows, grid.depth):
                    spec = spec.placed(axis.name, Partial()) if axis.group else spec
                record_spec(inner, name, spec)
    return module


def split_hidden(tensor: Tensor, sequence_dim: int | None = None) -> Tensor:
    """Enter the layout that hidden states have between the parallel layers, in any mode.

    Args:
        tensor: Hidden states that are replicated on the tensor-parallel ranks.
        sequence_dim: As given to the layers.

    Returns:
        This rank's part.
    """
    grid, batch_dim = current_grid(), batch_dim_of(sequence_dim)
    grid.check_batch(tensor, batch_dim)
    tensor = grid.rows.split(grid.depth.split(tensor, batch_dim), grid.token_dim(sequence_dim))
    return grid.columns.split(tensor, -1, part_sizes(tensor.shape[-1], grid.columns.size))


def gather_hidden(tensor: Tensor, sequence_dim: int | None = None, *, num_features: int | None = None) -> Tensor:
    """Leave that layout, for code that is the same on every tensor-parallel rank.

    Args:
        tensor: This rank's part.
        sequence_dim: As given to the layers.
        num_features: The size of the full hidden states. Without it the ranks of a grid exchange theirs on the host.

    Returns:
        The full hidden states.
    """
    grid = current_grid()
    sizes = part_sizes(num_features, grid.columns.size) if num_features else class_counts(tensor, grid.columns.group)
    tensor = grid.rows.gather(grid.columns.gather(tensor, -1, sizes), grid.token_dim(sequence_dim))
    return grid.depth.gather(tensor, batch_dim_of(sequence_dim))


def split_batch(tensor: Tensor, dim: int = 0) -> Tensor:
    """The samples that this rank has between a column layer and a row layer. Off a grid, that is all of them.

    Args:
        tensor: Something for each sample, such as an attention mask, that is replicated on the tensor-parallel ranks.
        dim: Its batch dimension.

    Returns:
        This rank's samples.
    """
    return current_grid().split_batch(tensor, dim)


def split_sequence(tensor: Tensor, dim: int) -> Tensor:
    """Enter the sequence-sharded form. It is `split_hidden` with a sequence dimension.

    Args:
        tensor: A tensor that is replicated on the tensor-parallel ranks.
        dim: Its sequence dimension, whose size the degree must divide.

    Returns:
        This rank's shard.
    """
    return split_hidden(tensor, dim)


def gather_sequence(tensor: Tensor, dim: int) -> Tensor:
    """Leave the sequence-sharded form. It is `gather_hidden` with a sequence dimension.

    Args:
        tensor: This rank's shard.
        dim: Its sequence dimension.

    Returns:
        The full sequence.
    """
    return gather_hidden(tensor, dim)


def _drawn(build: Callable[[], Any], init_method: Initializer | None) -> Any:
    with init_paused(), torch.no_grad():
        layer = build()
        if init_method:
            init_method(layer.weight)
    return layer
