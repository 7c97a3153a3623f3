"""`param.grad` between backward and step: what user code finds there, and what becomes of its changes.

Note [Changes to param.grad]: a reduction moves the gradients into shards, where user code cannot clip, mask or clear
them. So after a window's last backward each `param.grad` is a placeholder, whose edits go to the shard. Setting
`param.grad` runs no code of ours. It is found when the placeholders are taken back, before the next backward or the
step: None clears the parameter's range of the shard, and a tensor replaces it by that tensor's mean over the ranks.
Stages 2 and 3 reduce in every backward, so they show the sum so far in the same way until `step` has counted it. At
other times `param.grad` is None there, and a tensor that is put there is added.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import Tensor

from dsbackend._torch_private import without_subclass_dispatch, zero_all
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import UsageError
from dsbackend.sharding.dims import DATA
from dsbackend.sharding.layout import Span
from dsbackend.zero.accumulation import Accumulation
from dsbackend.zero.gradient import Gradient
from dsbackend.zero.gradient_norms import GradientNorms, count_parts
from dsbackend.zero.placeholder import ShardedGrad, Values, set_grad

_grad_of = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


class _Slot(NamedTuple):
    gradient: Gradient
    position: int
    span: Span

    @property
    def param(self) -> Tensor:
        return self.gradient.bucket.params[self.position]


class ParamGrads:
    """Sets `param.grad` after a backward, and takes it back. Parameters are numbered through all buckets.

    The loops that every step runs use `map`, so that they execute no Python for each parameter.
    """

    def __init__(self, gradients: Sequence[Gradient], mesh: Mesh, accumulation: Accumulation) -> None:
        self.is_shown = False  # Whether `param.grad` was left as a placeholder.
        self.table = GradientNorms(gradients, mesh)
        self.assigned: dict[int, Tensor] = {}  # Taken from `param.grad`, and not yet reduced.
        self._gradients = gradients
        self._mesh = mesh
        self._accumulation = accumulation
        self._slots = [
            _Slot(gradient, position, gradient.bucket.layout.overlap(position, gradient.bucket.state_range))
            for gradient in gradients
            for position in range(len(gradient.bucket.params))
        ]
        self._first = {slot.gradient: index for index, slot in enumerate(self._slots) if not slot.position}
        self._given: set[int] = set()  # The parameters that have a gradient even without a backward.
        self._was_shown = False
        self._may_be_held = False  # Whether user code may have a reference to a placeholder.

        # These lists leave out the parameters that another optimizer steps, which always get plain gradients.
        self._trained = [gradient for gradient in gradients if gradient.is_trained]
        self._indices = [index for index, slot in enumerate(self._slots) if slot.gradient.is_trained]
        self._params = [self._slots[index].param for index in self._indices]
        self._placeholders: list[ShardedGrad] = []
        self._own_references = _most_references([object()])

    def __del__(self) -> None:
        """The model may outlive its engine."""
        if self.is_shown:
            _drop_grads([param for param in self._params if isinstance(param.grad, ShardedGrad)])

    @property
    def has_gradients(self) -> bool:
        return bool(self._accumulation.num_backwards or self._given)

    def index_of(self, gradient: Gradient, position: int) -> int:
        return self._first[gradient] + position

    def unit(self, gradient: Gradient) -> float:
        """What the shard holds for a gradient of 1."""
        return self._accumulation.gradient_scale / (count_parts(gradient, self._mesh) if self.table.is_measured else 1)

    def show(self) -> None:
        """Fill `param.grad` after a backward that has reduced. Every rank calls it."""
        if not (self._accumulation.gradient_scale == 1 and self._can_be_plain):
            self.table.measure()
            self._attach()
        self.expose()

    def expose(self) -> None:
        """Fill `param.grad` where that costs nothing, because this rank holds the full gradient."""
        for gradient in self._gradients:
            if gradient.can_expose and not gradient.is_shown:
                gradient.expose_as_grad()
                self.table.is_edited = True  # A plain tensor's edits cannot be seen.

    def take_back(self) -> bool:
        """Empty `param.grad`, and apply what user code has set. Returns whether it has cleared all gradients."""
        self._was_shown = self.is_shown
        with without_subclass_dispatch():
            if any(gradient.is_exposed_as_grad for gradient in self._trained):
                return not any(gradient.has_unreduced for gradient in self._trained)
            expected: Iterable[Tensor | None] = self._placeholders if self.is_shown else repeat(None)
            if all(map(is_, map(_grad_of, self._params), expected)):
                self._detach()
                return False
            is_cleared = all(map(is_, map(_grad_of, self._params), repeat(None)))
        if not is_cleared:
            self._apply_changes()
        return is_cleared

    def put_back(self) -> None:
        """Undo `take_back`, since no gradient has been added after it."""
        if self._was_shown:
            self._attach()
        for index, grad in self.assigned.items():
            set_grad(self._slots[index].param, grad)
        self.assigned.clear()

    def take_arrival(self, param: Tensor) -> Tensor | None:
        """Take out a gradient that autograd has accumulated before `take_back`, to which it would look assigned."""
        grad = param.grad
        if not isinstance(grad, ShardedGrad):
            param.grad = None
            return grad
        arrival, grad.incoming = grad.incoming, None
        param.grad = grad if grad.origin is None else grad.origin
        return None if arrival is None else arrival.clone()

    def note_backward(self) -> None:
        """The shards have new terms. A parameter that has been frozen in every backward so far has no gradient."""
        self.table.forget()
        self._was_shown = False
        with without_subclass_dispatch():
            is_any_frozen = not all(map(_requires_grad, self._params))
        for gradient in self._gradients:
            params = gradient.bucket.params
            had_none = gradient.skipped if gradient.has_seen_backward else range(len(params))
            gradient.skipped = {at for at in had_none if not params[at].requires_grad} if is_any_frozen else set()
            gradient.has_seen_backward = True

    @torch.no_grad()
    def queue_assigned(self) -> set[Gradient]:
        """Add the assigned tensors to `param.grad` as if a backward had made them. Returns the buckets to reduce."""
        queued = set()
        for index, grad in self.assigned.items():
            gradient, param = self._slots[index].gradient, self._slots[index].param
            factor = self._accumulation.gradient_scale / count_parts(gradient, self._mesh) / gradient.mean_scale
            term = grad.to_dense() * factor
            set_grad(param, term if param.grad is None else term + param.grad)
            queued.add(gradient)
        self.assigned.clear()
        return queued

    def skip_missing(self) -> None:
        """Without a backward, a step moves only the parameters that were given a gradient."""
        if not self._accumulation.num_backwards:
            for index in set(self._indices) - self._given:
                self._slots[index].gradient.skipped.add(self._slots[index].position)

    def zero(self) -> None:
        """Start again from gradients of zero."""
        self._given.update(self._indices)
        with without_subclass_dispatch():
            grads = [grad for grad in map(_grad_of, self._params) if grad is not None]
        if grads:
            zero_all(grads)

    def release(self, indices: Collection[int] | None = None) -> None:
        """The shards are about to lose these gradients, so a placeholder that user code has kept gets a copy."""
        if self._may_be_held and _most_references(self._placeholders) > self._own_references:
            for at, count in enumerate(_references(self._placeholders)):
                if count > self._own_references and (indices is None or self._indices[at] in indices):
                    self._placeholders[at].values_.leave_shard()
                    self._placeholders[at] = self._new_placeholder(self._indices[at])
        self._may_be_held &= indices is not None

    def discard(self) -> None:
        self._detach()
        self.release()
        self.table.forget()
        self._was_shown = False
        for gradient in self._gradients:
            gradient.skipped.clear()
            gradient.has_seen_backward = False
        self.assigned.clear()
        self._given.clear()

    def read_current(self, index: int) -> Tensor:
        """This rank's range of a gradient, also if user code has set `param.grad` and that is yet to be taken back."""
        grad = self._slots[index].param.grad
        if isinstance(grad, ShardedGrad):
            return self._own_values(index, grad)
        own = self.read(index)
        if grad is None or not self.is_shown:
            return own.zero_() if self.is_shown else own
        span = self._slots[index].span
        return own.copy_(grad.detach().to_dense().reshape(-1)[span.start : span.stop])

    def replace(self, index: int, values: Tensor) -> None:
        """Set this rank's range of a gradient, whatever user code has done to `param.grad`."""
        slot = self._slots[index]
        self.write(index, values, widened=True)
        if slot.gradient.is_shown:
            set_grad(slot.param, self._placeholders[self._indices.index(index)])

    def _note_write(self, index: int) -> None:
        """This rank's range of a gradient has new values."""
        self.table.invalidate(index)
        self._given.add(index)
        self._slots[index].gradient.skipped.discard(self._slots[index].position)

    # What placeholders call.

    def read(self, index: int) -> Tensor:
        gradient, _, span = self._slots[index]
        own = gradient.read()[span.in_shard]
        return own.to(torch.promote_types(own.dtype, torch.float32)) / self.unit(gradient)

    def write(self, index: int, values: Tensor, widened: bool = False) -> None:
        gradient, _, span = self._slots[index]
        shard = gradient.read(widened)
        shard[span.in_shard] = values * self.unit(gradient)
        gradient.write(shard)
        self._note_write(index)

    def scale(self, indices: Sequence[int], factor: Tensor | float | None) -> None:
        """Multiply gradients by `factor`, or zero them if that is None."""
        for gradient, own in self._by_bucket(indices).items():
            first = self._first[gradient]
            count = len(gradient.bucket.params)
            shard = gradient.read()
            runs = [(slice(index, index + 1), self._slots[index].span.in_shard) for index in own]
            if len(own) == len(set(own)) == count:
                runs = [(slice(first, first + count), slice(None))]
            for rows, part in runs:
                _ = shard[part].zero_() if factor is None else shard[part].mul_(factor)
                self.table.scale(rows, factor)
            gradient.write(shard)

    def norms(self, index: int) -> Tensor | None:
        if (row := self.table.row(index)) is None:
            return None
        return torch.stack([row[0].sqrt(), row[1]]) / self._accumulation.gradient_scale

    def measure(self, indices: Sequence[int]) -> None:
        """Every rank calls it, after it has edited these gradients."""
        if self.table.is_measured:
            groups = self._by_bucket(sorted(set(indices)))
            rows = [gradient.norms([self._slots[index].position for index in own]) for gradient, own in groups.items()]
            self.table.measure_again([index for own in groups.values() for index in own], torch.cat(rows))

    def holders(self, index: int) -> Sequence[int]:
        return self._mesh[self._slots[index].gradient.spec.zero_axis].global_ranks

    @property
    def _can_be_plain(self) -> bool:
        """At stage 0, whether views of the reduced gradients are the model's gradients, with nothing on other ranks."""
        return all(
            gradient.can_expose
            and not (gradient.spec.shards or gradient.spec.partial_axes or gradient.spec.zero_axis != DATA)
            for gradient in self._trained
        )

    def _apply_changes(self) -> None:
        """See Note [Changes to param.grad]."""
        with without_subclass_dispatch():
            expected: Iterable[Tensor | None] = self._placeholders if self.is_shown else repeat(None)
            found = zip(self._indices, map(_grad_of, self._params), expected, strict=False)
            changes = {index: grad for index, grad, own in found if grad is not own}
        del found
        for index in [index for index, grad in changes.items() if grad is not None and not grad.numel()]:
            if self.is_shown and self._slots[index].gradient.bucket.layout.numels[self._slots[index].position]:
                raise UsageError(
                    f"A parameter of {self._slots[index].gradient.bucket.label} was given an empty gradient, "
                    "as `zeros(param.shape)` makes one. Use `zeros_like(param)`, or edit `param.grad` in place."
                )
            del changes[index]
        sharded = {index: self._own_values(index, grad) for index, grad in changes.items() if type(grad) is ShardedGrad}
        if self.is_shown:
            self._detach()
            self.release(changes)
            self.scale(list(changes), None)
        _drop_grads(self._params)
        for index, grad in changes.items():
            if index in sharded:
                self.write(index, self.read(index) + sharded[index])
            elif grad is None:
                self._slots[index].gradient.skipped.add(self._slots[index].position)
            else:
                self.assigned[index] = grad.detach()
                self._note_write(index)

    def _own_values(self, index: int, grad: ShardedGrad) -> Tensor:
        slot = self._slots[index]
        if grad.values_.param() is slot.param and grad.key is None:
            return grad.values_.read()
        if grad.values_.is_complete:
            return grad.picked(grad.unsharded()).reshape(-1)[slot.span.start : slot.span.stop]
        raise UsageError(
            f"A parameter of {slot.gradient.bucket.label} was given another's sharded gradient, of which this rank "
            "holds another range. Use deepspeed.utils.safe_get_full_grad and safe_set_full_grad."
        )

    def _attach(self) -> None:
        if not self._placeholders:
            self._placeholders += map(self._new_placeholder, self._indices)
        with without_subclass_dispatch():
            try:
                any(map(setattr, self._params, repeat("grad"), self._placeholders))
            except RuntimeError:  # At stage 3, a parameter is gathered that was not the last time, or the reverse.
                for param, placeholder in zip(self._params, self._placeholders, strict=True):
                    set_grad(param, placeholder)
        _drop_grads([gradient.bucket.params[position] for gradient in self._trained for position in gradient.skipped])
        self._set_shown(True)
        self._may_be_held = True

    def _detach(self) -> None:
        if self.is_shown:
            _drop_grads(self._params)
            self._set_shown(False)

    def _set_shown(self, is_shown: bool) -> None:
        self.is_shown = is_shown
        for gradient in self._trained:
            gradient.is_shown = is_shown

    def _new_placeholder(self, index: int) -> ShardedGrad:
        slot = self._slots[index]
        bucket = slot.gradient.bucket
        values = Values(weakref.ref(slot.param), slot.span, bucket.sharding.num_shards == 1, weakref.proxy(self), index)
        with torch.inference_mode(False):
            return ShardedGrad.of(values, bucket.layout.shapes[slot.position], bucket.dtype, bucket.memory.device)

    def _by_bucket(self, indices: Iterable[int]) -> dict[Gradient, list[int]]:
        groups = defaultdict(list)
        for index in indices:
            groups[self._slots[index].gradient].append(index)
        return groups


def _drop_grads(params: Sequence[Tensor]) -> None:
    with without_subclass_dispatch():
        any(map(setattr, params, repeat("grad"), repeat(None)))


def _references(items: Sequence[object]) -> list[int]:
    return list(map(sys.getrefcount, items))


def _most_references(items: Sequence[object]) -> int:
    return max(_references(items), default=0)
