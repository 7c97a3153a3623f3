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
from torch.autograd.function import once_differentiable

from dsbackend.distributed.group import Group
from dsbackend.errors import ConfigError
from dsbackend.parallel import collectives
from dsbackend.parallel.groups import job_mesh, tensor_group
from dsbackend.parallel.tensor.shards import mark, own_part
from dsbackend.sharding.dims import check_degree
from dsbackend.sharding.layout import part_sizes
from dsbackend.sharding.spec import Partial, Shard, ShardingSpec, spec_of
from dsbackend.zero.init import init_paused

AnyModule = TypeVar("AnyModule", bound=nn.Module)
Initializer = Callable[[Tensor], Any]


class ParallelLayer(nn.Module):
    def __init__(self, sequence_dim: int | None) -> None:
        super().__init__()
        self.group, self.sequence_dim = tensor_group(), sequence_dim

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
        self.register_parameter(name, nn.Parameter(own_part(whole.detach(), spec, job_mesh())))
        mark(self, name, spec)

    def _summed(self, terms: Tensor) -> Tensor:
        assert self.group is not None
        if self.sequence_dim is None:
            return collectives.sum_over(terms, self.group, in_place=True)
        return collectives.sum_and_split(terms, self.sequence_dim, self.group)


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
        self.in_features, self.out_features, self.gather_output = in_features, out_features, gather_output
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
            return F.linear(x, self.weight, self.bias)
        output = _column_product(x, self.weight, self.bias, self.group, self.sequence_dim)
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
        self.in_features, self.out_features, self.input_is_parallel = in_features, out_features, input_is_parallel
        whole = _drawn(lambda: nn.Linear(in_features, out_features, bias), init_method)
        self._keep("weight", whole.weight, 1)
        self._keep("bias", whole.bias, None)
        if sequence_dim is not None:
            mark_sequence_sharded(self)

    def forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return F.linear(x, self.weight, self.bias)
        if not self.input_is_parallel:
            x = collectives.split_along(x, -1, self.group, part_sizes(self.in_features, self.group.size))
        output = self._summed(F.linear(x, self.weight))
        return output if self.bias is None else output + self.bias.to(output.dtype)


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
        return self._summed(own_rows(lambda own: F.embedding(own, self.weight), ids, self.num_embeddings, self.group))


def own_rows(look_up: Callable[[Tensor], Tensor], ids: Tensor, vocabulary_size: int, group: Group) -> Tensor:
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
                mark(inner, name, spec.placed("tp", Partial()))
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


@torch.compiler.disable
def _column_product(x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, sequence_dim: int | None) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    return _ColumnProduct.apply(x, weight, bias, group, sequence_dim)


class _ColumnProduct(torch.autograd.Function):
    """The input's gradient travels while the weight's is computed. Of a split sequence only the own part is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, dim: int | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.group, ctx.dim = group, dim
        return F.linear(x if dim is None else collectives.joined(x, dim, group), weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), group, dim = ctx.saved_tensors, ctx.group, ctx.dim
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        if needs_weight and dim is not None:
            x = collectives.joined(x, dim, group)
        finish = None
        if needs_x and dim is None:
            finish = collectives.start_sum(grad @ weight, group)
        elif needs_x:
            finish = collectives.start_part_of_sum(grad @ weight, dim, group)
        rows = grad.reshape(-1, grad.shape[-1])
        grad_weight = rows.T @ x.reshape(-1, x.shape[-1]) if needs_weight else None
        grad_bias = rows.sum(0) if needs_bias else None
        return finish() if finish else None, grad_weight, grad_bias, None, None
