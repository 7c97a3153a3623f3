"""The optimizer that was given to `initialize`, whose methods user code may go on calling.

By themselves they would find no gradients, and only this rank's part of the state. So the engine takes them over.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from dsbackend._torch_private import without_step_hooks, without_subclass_dispatch
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.optim.client_update import data_replaced
from dsbackend.optim.kernel_rules import ParamGroup
from dsbackend.optim.overrides import Override
from dsbackend.optim.own_methods import on_first_use_of_groups, writing_methods
from dsbackend.optim.shard import OptimizerShard
from dsbackend.optim.step_hooks import Closure
from dsbackend.zero.runtime import Runtime

Method = Callable[..., Any]


class ReturnedOptimizer(Protocol):
    """What this file asks of the optimizer that `initialize` has returned."""

    runtime: Runtime

    @property
    def shards(self) -> list[OptimizerShard]: ...

    def step(self, closure: Closure | None = None) -> Any: ...

    def follow_groups(self) -> None: ...

    def masters_as_parameters(self, call: str, with_gradients: bool) -> AbstractContextManager[None]: ...


class GivenOptimizer:
    """Routes the given optimizer's methods through the engine. While its own code runs, they are its own again."""

    def __init__(self, optimizer: Optimizer, returned: ReturnedOptimizer, has_own_step: bool) -> None:
        self._optimizer = optimizer
        self._returned: ReturnedOptimizer = weakref.proxy(returned)
        self._has_own_step = has_own_step
        self._is_running = False  # Whether the optimizer's own code is running.
        self._has_stepped = False  # Whether its `step` has made the last update.
        self._deferred_at = 0  # How many backwards the window had when its `step` came too early.
        handlers: dict[str, Method] = {
            "step": self._step,
            "zero_grad": self._zero_grad,
            "add_param_group": self._add_param_group,
            "load_state_dict": self._load_state_dict,
        }
        self._overrides = [Override(optimizer, name, handler) for name, handler in handlers.items()]
        for owner, name, uses_gradients, reads_groups in writing_methods(optimizer) if has_own_step else ():
            call = f"{type(owner).__name__}.{name}"
            self._overrides.append(Override(owner, name, self._call_on_masters, call, uses_gradients, reads_groups))

    def close(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()

    @contextmanager
    def running(self, is_running: bool = True) -> Iterator[None]:
        before = self._is_running
        self._is_running = is_running
        try:
            yield
        finally:
            self._is_running = before

    def begin_step(self) -> bool:
        """False if the given optimizer's `step` has already applied all gradients, and so done this step's work."""
        is_done = self._has_stepped and not self._has_gradients()
        self._has_stepped = False
        self._deferred_at = 0
        return not is_done

    def wants_closure(self) -> bool:
        """Whether a closure is for the optimizer to call. SAM's step has one backward behind it, and runs another."""
        return self._has_own_step and self._returned.runtime.accumulation.num_backwards > 0

    def step_with_closure(self, closure: Closure) -> Any:
        with without_step_hooks(self._optimizer):
            return self._call_on_masters("the optimizer's step", True, False, self._optimizer.step, closure)

    def _step(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Update once a window's gradients are complete, unless `engine.step` has done so."""
        return method(*args, **kwargs) if self._is_running else self._step_if_due(*args, **kwargs)

    def _step_if_due(self, closure: Closure | None = None) -> Any:
        loss = None
        if closure and not self.wants_closure():
            with torch.enable_grad():
                loss = closure()
            closure = None
        self._returned.runtime.check_open()
        window = self._returned.runtime.accumulation
        if window.has_only_counted or not self._has_gradients():
            return loss
        if window.is_managed and not window.is_boundary and 0 < window.num_backwards < window.steps and not closure:
            self._deferred_at = window.num_backwards
            return loss
        result = self._returned.step(closure)
        self._has_stepped = True
        return result if closure else loss

    def _zero_grad(self, method: Method, *args: Any, **kwargs: Any) -> None:
        """It keeps the gradients of a `step` that came too early, as it keeps those that `engine.step` has counted."""
        if not self._is_running:
            runtime = self._returned.runtime
            set_to_none = args[0] if args else kwargs.get("set_to_none")
            if 0 < self._deferred_at == runtime.accumulation.num_backwards:
                return
            if not runtime.zero_grad(set_to_none is not False):
                return
        method(*args, **kwargs)

    def _add_param_group(self, method: Method, param_group: ParamGroup) -> None:
        num_groups = len(self._optimizer.param_groups)
        method(param_group)
        if not self._is_running and not any(bucket.gather_counts for bucket in self._returned.runtime.buckets):
            try:
                self._returned.follow_groups()
            except (UsageError, UnsupportedError):
                del self._optimizer.param_groups[num_groups:]
                raise

    def _load_state_dict(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """torch casts the state to its parameter's dtype, which would round it to 16 bits."""
        shards = [shard for shard in self._returned.shards if shard.has_master and not self._is_running]
        params = [param for shard in shards for param in shard.bucket.params]
        scalars = [torch.zeros((), dtype=shard.master_dtype, device=shard.compute_device) for shard in shards]
        stubs = [
            scalar.expand(shape)
            for shard, scalar in zip(shards, scalars, strict=True)
            for shape in shard.bucket.layout.shapes
        ]
        with data_replaced(params, stubs), self.running():
            return method(*args, **kwargs)

    def _call_on_masters(
        self, call: str, uses_gradients: bool, reads_groups: bool, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run one of the optimizer's own methods. See own_methods.py."""
        if self._is_running:
            return method(*args, **kwargs)
        self._returned.follow_groups()
        with self.running(), ExitStack() as stack:

            def begin() -> None:
                stack.enter_context(self._returned.masters_as_parameters(call, uses_gradients))

            def outside(closure: Method, *args: Any, **kwargs: Any) -> Any:
                """A closure runs the model, which needs its own weights back."""
                stack.close()
                with self.running(False):
                    result = closure(*args, **kwargs)
                begin()
                return result

            is_lazy = reads_groups and not any(map(_is_closure, (*args, *kwargs.values())))
            args = tuple(partial(outside, arg) if _is_closure(arg) else arg for arg in args)
            kwargs = {name: partial(outside, arg) if _is_closure(arg) else arg for name, arg in kwargs.items()}
            if not is_lazy:
                begin()
            with on_first_use_of_groups(self._optimizer, begin) if is_lazy else nullcontext():
                return method(*args, **kwargs)

    def _has_gradients(self) -> bool:
        if self._returned.runtime.grads.has_gradients:
            return True
        with without_subclass_dispatch():
            return any(param.grad is not None for shard in self._returned.shards for param in shard.bucket.params)


def _is_closure(argument: object) -> bool:
    return callable(argument) and not isinstance(argument, torch.nn.Module | type)
