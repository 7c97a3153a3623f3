"""The floating-point operations of a forward pass, module by module, on torch's `FlopCounterMode`.

torch counts matrix products, convolutions and attention, at two operations for each multiply-accumulate.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from dsbackend._torch_private import cpu_flash_attention
from dsbackend.errors import UsageError
from dsbackend.observe.output import show
from dsbackend.observe.timers import Timer
from dsbackend.observe.units import (
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
    table,
)
from dsbackend.patching.forwards import skippable_hook

if TYPE_CHECKING:
    from torch.utils.flop_counter import FlopCounterMode

ModuleTypes = Collection[type[nn.Module]]
_COLUMNS = ("parameters", "flops", "time")


class _Row(NamedTuple):
    name: str
    kind: str
    depth: int
    params: int
    flops: int
    seconds: float


class _NoModuleTracker(nullcontext[None]):
    """Replaces the counter's own tracker, whose gradient hooks fail on views of parameters under `no_grad`."""

    parents = frozenset({"Global"})


class FlopsProfiler:
    """Measures the calls of a model between `start_profile` and `stop_profile`.

    Args:
        model: The module whose calls, and whose submodules' calls, are measured.
        ds_engine: Unused, because an engine passes its times to `print_model_profile`.
        recompute_fwd_factor: The share of forward that activation checkpointing repeats, for the backward's rate.
    """

    def __init__(self, model: nn.Module, ds_engine: object = None, recompute_fwd_factor: float = 0.0) -> None:
        self.model = model
        self.recompute_fwd_factor = recompute_fwd_factor
        self._active = ExitStack()
        self._counter = _new_counter()
        self._ignored: tuple[type[nn.Module], ...] = ()
        self.reset_profile()

    def start_profile(self, ignore_list: ModuleTypes | None = None) -> None:
        """Drop earlier figures and start measuring.

        Args:
            ignore_list: Classes whose modules count as no flops.
        """
        self.stop_profile()
        self._ignored = tuple(ignore_list or ())
        self._counter = self._active.enter_context(_new_counter())
        self.reset_profile()
        for module in self.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # They take no hooks; their parents count them.
                self._active.enter_context(module.register_forward_pre_hook(self._enter))
                self._active.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def stop_profile(self) -> None:
        """Stop measuring and keep the figures."""
        self._active.close()

    def reset_profile(self) -> None:
        """Drop the figures so far. Measuring goes on if it has been started."""
        self._flops: dict[nn.Module, int] = defaultdict(int)
        self._timers: dict[nn.Module, Timer] = defaultdict(functools.partial(Timer, "module"))
        self._calls: list[tuple[nn.Module, int]] = []
        self._left_out = 0

    def end_profile(self) -> None:
        """Stop measuring and drop the figures."""
        self.stop_profile()
        self.reset_profile()

    @property
    def flops(self) -> int:
        """The floating-point operations so far."""
        return self._totals().flops

    @property
    def params(self) -> int:
        """The number of parameters."""
        return self._totals().params

    def get_total_flops(self, as_string: bool = False) -> int | str:
        """Return the floating-point operations.

        Args:
            as_string: Whether to give text with a unit, in place of a number.
        """
        flops = self._totals().flops
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> int | str:
        """Return the multiply-accumulates, which are half the flops.

        Args:
            as_string: Whether to give text with a unit, in place of a number.
        """
        macs = self._totals().flops // 2
        return macs_to_string(macs) if as_string else macs

    def get_total_duration(self, as_string: bool = False) -> float | str:
        """Return the seconds spent in forward.

        Args:
            as_string: Whether to give text with a unit, in place of a number.
        """
        seconds = self._totals().seconds
        return duration_to_string(seconds) if as_string else seconds

    def get_total_params(self, as_string: bool = False) -> int | str:
        """Return the number of parameters, with sharded ones at their full size.

        Args:
            as_string: Whether to give text with a unit, in place of a number.
        """
        params = self._totals().params
        return params_to_string(params) if as_string else params

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: str | None = None,
        *,
        backward_seconds: float = 0.0,
        step_seconds: float = 0.0,
    ) -> None:
        """Print the totals, and the costliest classes at each depth.

        Args:
            profile_step: The step to name in the heading.
            module_depth: The deepest level of modules to show; -1 shows all.
            top_modules: How many classes to show at each depth.
            detailed: Whether to add a line for every module.
            output_file: A file to write in place of printing.
            backward_seconds: The time of backward, if it is to be shown.
            step_seconds: The time of the update, if it is to be shown.
        """
        lines = [f"Flops profile of step {profile_step}", *self._summary(backward_seconds, step_seconds)]
        lines += ["", *self._costliest(module_depth, top_modules)]
        if detailed:
            lines += ["", *self._details(module_depth)]
        if not output_file:
            show("\n".join(lines))
            return
        path = Path(output_file).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")

    def print_model_aggregated_profile(self, module_depth: int = -1, top_modules: int = 1) -> None:
        """Print the costliest classes at each depth.

        Args:
            module_depth: The deepest level of modules to show; -1 shows all.
            top_modules: How many classes to show at each depth.
        """
        show("\n".join(self._costliest(module_depth, top_modules)))

    def _count(self) -> int:
        return self._counter.get_total_flops() - self._left_out

    @skippable_hook
    def _enter(self, module: nn.Module, args: object) -> None:
        self._calls.append((module, self._count()))
        if not self._timers[module].is_running:
            self._timers[module].start()

    @skippable_hook
    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if not self._calls or self._calls[-1][0] is not module:
            return  # An earlier pre-hook raised, or the profile was reset during this call.
        flops = self._count() - self._calls.pop()[1]
        if isinstance(module, self._ignored):
            self._left_out += flops
            flops = 0
        if all(caller is not module for caller, _ in self._calls):
            self._flops[module] += flops
            self._timers[module].stop()

    def _row(self, name: str, module: nn.Module) -> _Row:
        params = sum(getattr(param, "ds_numel", param.numel()) for param in module.parameters())
        depth = name.count(".") + 1 if name else 0
        called = list(self._outermost_called(module))
        flops = sum(self._flops[part] for part in called)
        seconds = sum(self._timers[part].elapsed_total(reset=False) for part in called) / 1000
        return _Row(name, type(module).__name__, depth, params, flops, seconds)

    def _outermost_called(self, module: nn.Module) -> Iterator[nn.Module]:
        """A module that was never called itself (a ModuleList, or a root under `generate`) is the sum of its parts."""
        if module in self._flops:
            yield module
        else:
            yield from dict.fromkeys(part for child in module.children() for part in self._outermost_called(child))

    def _totals(self) -> _Row:
        return self._row("", self.model)

    def _rows(self, max_depth: int) -> list[_Row]:
        rows = [self._row(name, module) for name, module in self.model.named_modules()]
        return [row for row in rows if max_depth < 0 or row.depth <= max_depth]

    def _summary(self, backward_seconds: float, step_seconds: float) -> list[str]:
        total = self._totals()
        rows = [
            ("parameters", params_to_string(total.params)),
            ("forward flops", number_to_string(total.flops).strip()),
            ("forward MACs", macs_to_string(total.flops // 2)),
        ]
        backward_flops = (2 + self.recompute_fwd_factor) * total.flops
        for name, flops, seconds in (
            ("forward", total.flops, total.seconds),
            ("backward", backward_flops, backward_seconds),
        ):
            if seconds:
                rows += [
                    (f"{name} time", duration_to_string(seconds)),
                    (f"{name} rate", flops_to_string(flops / seconds)),
                ]
        if step_seconds:
            rows.append(("step time", duration_to_string(step_seconds)))
        return table(rows)

    def _costliest(self, max_depth: int, how_many: int) -> list[str]:
        by_depth: dict[int, dict[str, list[_Row]]] = defaultdict(lambda: defaultdict(list))
        for row in self._rows(max_depth):
            by_depth[row.depth][row.kind].append(row)
        cells = [("costliest classes", *_COLUMNS)]
        for depth, by_kind in sorted(by_depth.items()):
            ranked = sorted(by_kind.items(), key=lambda item: sum(row.flops for row in item[1]), reverse=True)
            cells += [(f"depth {depth}: {len(rows)} x {kind}", *_cells(rows)) for kind, rows in ranked[:how_many]]
        return table(cells)

    def _details(self, max_depth: int) -> list[str]:
        cells = [("module", *_COLUMNS)]
        for row in self._rows(max_depth):
            cells.append((f"{'  ' * row.depth}{row.name.rpartition('.')[2] or 'model'} ({row.kind})", *_cells([row])))
        return table(cells)


def get_model_profile(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | None = None,
    ignore_modules: ModuleTypes | None = None,
    mode: str = "forward",
) -> tuple[int | str, int | str, int | str]:
    """Put a model in eval mode, and measure one call of it.

    Args:
        model: The module.
        input_shape: The shape of a tensor of zeros to call it with, in place of `args`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        print_profile: Whether to print the profile.
        detailed: Whether the profile has a line for every module.
        module_depth: The deepest level of modules to show; -1 shows all.
        top_modules: How many classes to show at each depth.
        warm_up: The number of calls before the one that is measured.
        as_string: Whether to return text with units, in place of numbers.
        output_file: A file to write in place of printing.
        ignore_modules: Classes whose modules count as no flops.
        mode: "forward" calls the model, and "generate" calls its `generate`.

    Returns:
        The flops, the multiply-accumulates and the number of parameters.
    """
    if mode not in ("forward", "generate"):
        raise UsageError(f"mode is {mode!r}, but it must be 'forward' or 'generate'.")
    if input_shape is not None:
        args = [next(model.parameters(), torch.empty(0)).new_zeros(tuple(input_shape))]
    if not args and not kwargs:
        raise UsageError("get_model_profile has no input for the model. Give input_shape, args or kwargs.")
    target: Any = model if mode == "forward" else model.generate
    model.eval()
    for _ in range(warm_up):
        target(*args, **(kwargs or {}))

    profiler = FlopsProfiler(model)
    profiler.start_profile(ignore_modules)
    try:
        target(*args, **(kwargs or {}))
    finally:
        profiler.stop_profile()
    if print_profile:
        profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
    return profiler.get_total_flops(as_string), profiler.get_total_macs(as_string), profiler.get_total_params(as_string)


def _cells(rows: list[_Row]) -> tuple[str, str, str]:
    return (
        params_to_string(sum(row.params for row in rows)),
        number_to_string(sum(row.flops for row in rows)).strip(),
        duration_to_string(sum(row.seconds for row in rows)),
    )


def _new_counter() -> "FlopCounterMode":
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton, which few jobs need.

    aten = torch.ops.aten
    # torch has formulas for its GPU attention kernels only.
    # Its formulas for products fail on the overloads that take an `out_dtype`, which the fused loss uses on a GPU.
    formulas: dict[Any, Any] = dict.fromkeys([aten.mm, aten.bmm, aten.addmm, aten.baddbmm], _product_flops)
    counter = FlopCounterMode(display=False, custom_mapping={cpu_flash_attention: _attention_flops, **formulas})
    counter.mod_tracker = _NoModuleTracker()  # type: ignore[assignment]
    return counter


def _product_flops(*args: object, **kwargs: object) -> int:
    *_, left, right = (shape for shape in args if isinstance(shape, torch.Size))
    return 2 * math.prod(left) * right[-1]


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *args: object, **kwargs: object) -> int:
    num_scores = math.prod(query[:-1]) * key[-2]
    return 2 * num_scores * (query[-1] + value[-1])
