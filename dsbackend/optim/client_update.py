"""The update of the shards by a client's optimizer, which steps stand-ins for the model's parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend.device.targets import Tier
from dsbackend.distributed.group import Group
from dsbackend.errors import UnsupportedError
from dsbackend.optim.shard import Shard
from dsbackend.optim.update import State, Update
from dsbackend.sharding.layout import Span


class SliceUpdate(Update):
    """Each stand-in is this rank's slice of one parameter's master, in that parameter's group.

    That is right for an elementwise optimizer, and for any optimizer when the slices are whole tensors.
    """

    makes_own_state = True

    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        super().__init__(optimizer, shards)
        if any(shard.target.tier is Tier.DISK for shard in shards):
            raise UnsupportedError(
                f"{type(optimizer).__name__} keeps its own state, which cannot be offloaded to nvme. Offload it to "
                '"cpu", or use Adam, AdamW, Lion, Adagrad or SGD.'
            )
        self._proxies = {
            param: _proxy_for(param, shard)
            for shard in shards
            for position, param in enumerate(shard.bucket.params)
            if self.span(shard, position).numel
        }
        self._values: dict[Shard, Tensor] = {}  # The flat tensor of which a shard's stand-ins are views.
        self._is_state_offloaded = False
        earlier = dict(optimizer.state)
        optimizer.state.clear()
        self._model_params = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = [self._proxies[param] for param in group["params"] if param in self._proxies]
        self.load(earlier)
        self.after_move()

    def _apply(self, factor: Tensor) -> Iterator[Shard]:
        for shard in self.shards:
            with shard.gradient.opened() as grad, shard.opened_master() as master:
                scaled = grad.to(master.dtype, copy=True).mul_(factor.to(grad.device))
                self._point_proxies(shard, self._collect(shard, master), self._collect(shard, scaled))
            shard.gradient.clear()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for shard in self.shards:
            self._hand_back(shard)
            shard.copy_master_to_weights()
            yield shard

    @contextmanager
    def opened_state(self, shard: Shard, write: bool = False) -> Iterator[list[State]]:
        proxies = [self._proxies.get(param) for param in shard.bucket.params]
        yield [{} if proxy is None else self.optimizer.state[proxy] for proxy in proxies]

    def offload(self, pinned: bool, masters: bool, state: bool) -> None:
        self._is_state_offloaded |= state
        super().offload(pinned, masters, state)

    def reload(self) -> None:
        self._is_state_offloaded = False
        super().reload()

    def nbytes(self, shard: Shard) -> int:
        with self.opened_state(shard) as states:
            return shard.nbytes + sum(v.nbytes for state in states for v in state.values() if isinstance(v, Tensor))

    def after_move(self) -> None:
        for shard in self.shards:
            device = torch.device("cpu") if self._is_state_offloaded else shard.compute_device
            with shard.opened_master() as master, self.opened_state(shard) as states:
                self._point_proxies(shard, self._collect(shard, master), None)
                for state in states:
                    # Step counts stay on the host, where torch's optimizers read them.
                    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
                    state.update({name: value.to(device) for name, value in tensors.items() if name != "step"})

    def close(self) -> None:
        super().close()
        for group, params in zip(self.optimizer.param_groups, self._model_params, strict=False):
            group["params"] = params

    def _collect(self, shard: Shard, values: Tensor) -> Tensor:
        """The flat tensor of which the stand-ins are views, given this rank's shard of it."""
        return values

    def _hand_back(self, shard: Shard) -> None:
        """Bring the stand-ins' new values into the master. Some optimizers replace `data` and do not write to it."""
        for position, param in enumerate(shard.bucket.params):
            if (proxy := self._proxies.get(param)) is not None:
                own = self._values[shard][self.span(shard, position).in_shard]
                if proxy.data_ptr() != own.data_ptr():
                    own.copy_(proxy.detach().reshape(-1))

    def _point_proxies(self, shard: Shard, values: Tensor, grads: Tensor | None) -> None:
        self._values[shard] = values
        for position, param in enumerate(shard.bucket.params):
            if (proxy := self._proxies.get(param)) is not None:
                part, shape = self.span(shard, position).in_shard, self.state_shape(shard, position)
                proxy.data = values[part].view(shape)
                proxy.grad = None if grads is None or not param.requires_grad else grads[part].view(shape)


class FullTensorUpdate(SliceUpdate):
    """For optimizers that need whole tensors, such as Muon and Lamb: each bucket has one rank that steps it.

    The masters stay sharded. In a step they and the gradients go to that rank, and the new values come back.
    """

    def __init__(self, optimizer: Optimizer, shards: Sequence[Shard]) -> None:
        self._owners: dict[Shard, int] = {}
        loads: dict[tuple[int, ...], list[int]] = {}
        for shard in sorted(shards, key=lambda shard: -shard.numel):
            if shard.bucket.sharding.weights and shard.bucket.sharding.replicas:
                raise UnsupportedError(
                    f"{type(optimizer).__name__} needs whole tensors, which does not work with zero_hpz_partition_size."
                )
            group = _holders(shard)
            load = loads.setdefault(tuple(group.global_ranks), [0] * group.size)
            self._owners[shard] = load.index(min(load))
            load[self._owners[shard]] += shard.numel
        super().__init__(optimizer, shards)

    def span(self, shard: Shard, position: int) -> Span:
        layout = shard.bucket.layout
        return layout.overlap(position, slice(0, layout.numel if self._is_owner(shard) else 0))

    def state_shape(self, shard: Shard, position: int) -> tuple[int, ...]:
        return shard.bucket.layout.shapes[position] if self._is_owner(shard) else (0,)

    def _is_owner(self, shard: Shard) -> bool:
        return self._owners[shard] == _holders(shard).rank

    def _sizes(self, shard: Shard) -> tuple[list[int], list[int]]:
        """What this rank exchanges with each rank: as a holder of a shard, and as the owner."""
        ranks = range(_holders(shard).size)
        as_holder = [shard.numel * (rank == self._owners[shard]) for rank in ranks]
        return as_holder, [shard.numel * self._is_owner(shard) for _ in ranks]

    def _collect(self, shard: Shard, values: Tensor) -> Tensor:
        (sent, received), own = self._sizes(shard), values.to(shard.bucket.memory.device)
        whole = own.new_empty(sum(received))
        _holders(shard).all_to_all(whole, own, f"the optimizer's share of {shard.bucket.label}", received, sent).wait()
        return whole.to(values.device)

    def _hand_back(self, shard: Shard) -> None:
        super()._hand_back(shard)
        (received, sent), whole = self._sizes(shard), self._values[shard].to(shard.bucket.memory.device)
        own = whole.new_empty(shard.numel)
        _holders(shard).all_to_all(own, whole, f"the new weights of {shard.bucket.label}", received, sent).wait()
        with shard.opened_master(write=True) as master:
            master.copy_(own)


def _holders(shard: Shard) -> Group:
    group = shard.bucket.sharding.weights or shard.bucket.sharding.replicas
    assert group is not None
    return group


def _proxy_for(param: Parameter, shard: Shard) -> Parameter:
    proxy = Parameter(torch.empty(0, dtype=shard.master_dtype, device=shard.compute_device))
    # Some optimizers read marks that the program has put on parameters.
    marks = {name: value for name, value in vars(param).items() if not name.startswith(("_", "ds_"))}
    vars(proxy).update(marks)
    return proxy
