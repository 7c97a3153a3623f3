"""The update of the shards by a client's optimizer, which steps stand-ins for the model's parameters."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend.device.targets import Tier
from dsbackend.distributed.group import Group
from dsbackend.errors import UnsupportedError
from dsbackend.optim.nested import nested_optimizers, split_name, with_own_state
from dsbackend.optim.shard import Shard, take_in_edits
from dsbackend.optim.update import State, Update, is_step
from dsbackend.sharding.layout import Span


class SliceUpdate(Update):
    """Each stand-in is this rank's slice of one parameter's master, in that parameter's group.

    That is right for an elementwise optimizer, and for any optimizer when the slices are whole tensors. The
    optimizers that it wraps get the same parameters, and their state is shown under prefixed names.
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
        self._parts = nested_optimizers(optimizer)
        self._stateful = with_own_state(self._parts)
        self._groups_of: dict[Tensor, dict[str, int]] = defaultdict(dict)  # A parameter's group in each of those.
        for prefix, part in self._stateful.items():
            for index, group in enumerate(part.param_groups):
                for param in group["params"]:
                    self._groups_of[param][prefix] = index

        own = {param for group in optimizer.param_groups for param in group["params"]}
        earlier = {param: self._merged_state(param, param) for param in own}
        for param in own:
            for prefix in self._groups_of[param]:
                self._stateful[prefix].state.pop(param, None)
        self._model_params = [(part, [g["params"] for g in part.param_groups]) for part in self._parts.values()]
        for group in {id(group): group for part in self._parts.values() for group in part.param_groups}.values():
            kept = [param for param in group["params"] if param in self._proxies or param not in own]
            group["params"] = [self._proxies.get(param, param) for param in kept]
        self.load(earlier)
        self.after_move()

    def _apply(self, factor: Tensor) -> Iterator[Shard]:
        take_in_edits(self.shards)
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
        pairs = [(param, self._proxies.get(param)) for param in shard.bucket.params]
        states = [{} if proxy is None else self._merged_state(param, proxy) for param, proxy in pairs]
        yield states
        for (param, proxy), state in zip(pairs, states, strict=True):
            if write and proxy is not None:
                self._store_state(shard, param, proxy, state)

    def holder_of(self, name: str) -> Optimizer:
        return self._stateful.get(split_name(name)[0], self.optimizer)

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
            # Writing the state back puts it on the shard's device.
            with shard.opened_master() as master, self.opened_state(shard, write=True):
                self._point_proxies(shard, self._collect(shard, master), None)

    def close(self) -> None:
        for part in self._stateful.values():
            part.state.clear()
        for part, members in self._model_params:
            for group, params in zip(part.param_groups, members, strict=False):
                group["params"] = params

    def _merged_state(self, param: Tensor, key: Tensor) -> State:
        merged: State = {}
        for prefix in self._groups_of[param]:
            state = self._stateful[prefix].state.get(key, {})
            merged |= {f"{prefix}{name}" if prefix else name: value for name, value in state.items()}
        return merged

    def _store_state(self, shard: Shard, param: Tensor, proxy: Tensor, merged: State) -> None:
        device, groups = "cpu" if self._is_state_offloaded else shard.compute_device, self._groups_of[param]
        states: dict[str, State] = {prefix: {} for prefix in groups}
        for name, value in merged.items():
            prefix, key = split_name(name) if isinstance(name, str) else ("", name)
            if prefix not in groups:
                prefix, key = "", name
            group = self._stateful[prefix].param_groups[groups[prefix]]
            # torch's optimizers read step counts on the host, unless their kernels do so on the device.
            if isinstance(value, Tensor) and (not is_step(name) or group.get("fused") or group.get("capturable")):
                value = value.to(device)
            states[prefix][key] = value
        for prefix, state in states.items():
            held = self._stateful[prefix].state
            if state or proxy in held:  # Some optimizers take an entry, even an empty one, to mean that it is set up.
                held.setdefault(proxy, {}).clear()
                held[proxy].update(state)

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
                proxy.grad = None if grads is None or not shard.is_updated(position) else grads[part].view(shape)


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
