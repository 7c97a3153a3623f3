"""Checking that a transformers model computes the same function when its sequence is split.

That holds only if tokens meet nowhere but in the attention function, under a mask that we can rebuild, and if the model
takes its positions from `position_ids`. So we run a copy of the model (see `patching.probe`) on a short padded batch,
and then on each half of it. Each half must give attention, and return, its part of what the full run did.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dsbackend.errors import UnsupportedError
from dsbackend.log import logger
from dsbackend.parallel.sequence.full_attention import FullSequence, MaskedAttention
from dsbackend.patching.probe import Probe, call_with, probes_for, tensors_in
from dsbackend.patching.transformers import is_config, replaced_attention

_IS_REAL = [[0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0]]
_HALVES = (slice(0, 4), slice(4, 8))
_SHORT_WINDOW = 3


def check_sequence_split(model: nn.Module, device: torch.device) -> dict[nn.Module, int]:
    """Raise unless the model can be split.

    Returns:
        The sliding window of each attention module that does not pass its true one to the attention function.
    """
    for probe in probes_for(device):
        check = _Check(model, probe)
        try:
            wanted = check.run_full()
        except Exception as error:
            failure = error
            continue
        if reason := check.fault or check.fault_of_halves(wanted):
            raise UnsupportedError(
                f"Sequence parallelism would change what this {type(model).__name__} computes: {reason}. Train it "
                "without sequence parallelism."
            )
        return check.windows
    logger.warning(f"{type(model).__name__} could not be run on a small input, to check its sequence split: {failure}")
    return {}


class _Check:
    def __init__(self, model: nn.Module, probe: Probe) -> None:
        self._model = model
        self._probe = probe
        self._is_real = torch.tensor(_IS_REAL, dtype=torch.bool, device=probe.device)
        self._positions = torch.arange(len(_IS_REAL[0]), device=probe.device).expand(len(_IS_REAL), -1)
        self._originals: dict[nn.Module, nn.Module] = {}
        self._calls: list[tuple[list[Tensor], Tensor]] = []  # The full run's inputs and output of each attention.
        self.windows: dict[nn.Module, int] = {}
        self.fault: str | None = None

    def run_full(self) -> Tensor:
        return self._run(slice(None), self._attend_in_full)

    def fault_of_halves(self, wanted: Tensor) -> str | None:
        if wanted.shape[:2] != self._is_real.shape:
            return "its output pools over the positions of a sequence, of which each rank has only some"
        if not all(self._half_agrees(half, wanted) for half in _HALVES):
            return "it counts positions by itself in place of using position_ids, or mixes tokens outside attention"
        return None

    def _half_agrees(self, half: slice, wanted: Tensor) -> bool:
        calls = iter(self._calls)
        compared: list[tuple[Tensor, Tensor]] = []

        def attend(_core: Any, _module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
            inputs, output = next(calls)
            compared.extend((found, full[:, :, half]) for found, full in zip(args[:3], inputs, strict=True))
            return output[:, half].clone(memory_format=torch.contiguous_format), None

        try:
            compared.append((self._run(half, attend), wanted[:, half]))
        except Exception:
            return False
        return all(self._probe.agree(*both) for both in compared)

    def _run(self, part: slice, attend: Any) -> Tensor:
        with self._probe.running(), torch.no_grad(), replaced_attention("sdpa", attend):
            copies = self._probe.copy(self._model, attention="sdpa")
            self._originals = {copy: module for module, copy in copies.items()}
            self._shorten_windows()
            ids = self._probe.token_ids(*self._is_real.shape)[:, part]
            inputs = {"position_ids": self._positions[:, part], "attention_mask": self._is_real[:, part].long()}
            return tensors_in(call_with(copies[self._model], ids, inputs, use_cache=False, decoder_input_ids=ids))[0]

    def _shorten_windows(self) -> None:
        """A window has no effect on a sequence that is shorter than it. A module's may exceed its config's by one."""
        for copy, original in self._originals.items():
            if window := _window_of(original):
                vars(copy.config)["sliding_window"] = _SHORT_WINDOW
                if vars(copy).get("sliding_window") in (window, window + 1):
                    vars(copy)["sliding_window"] += _SHORT_WINDOW - window

    def _attend_in_full(
        self, core: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        kwargs.pop("softcap", None)  # Only flash attention takes it, and it acts on each score alone.
        wanted = core(module, query, key, value, mask, *args, **kwargs)[0]
        self._calls.append(([query.clone(), key.clone(), value.clone()], wanted.clone()))
        attention = MaskedAttention(core, module, args, kwargs)
        sequence = FullSequence(self._positions, self._is_real, num_ranks=1)

        def agrees(window: int | None) -> bool:
            attention.window = window
            found = attention.sdpa(sequence, query, key, value)
            return self._probe.agree(found[self._is_real], wanted[self._is_real])

        name = type(module).__name__
        tensors = {key for key, value in kwargs.items() if isinstance(value, Tensor)}
        if "position_ids" not in tensors:
            self.fault = f"{name} does not pass position_ids to the attention function"
        elif tensors - {"position_ids", "cache_position"}:
            self.fault = f"{name} gives attention a tensor for all its heads, such as a position bias"
        elif not agrees(attention.window):
            original = self._originals[module]
            if (window := _window_of(original)) and agrees(_SHORT_WINDOW):
                self.windows[original] = window
            else:
                self.fault = f"the attention_mask of {name} is more than padding, order and a window"
        return wanted, None


def _window_of(module: nn.Module) -> int | None:
    """The window in the config, unless the config derives it from another setting."""
    config = getattr(module, "config", None)
    return vars(config).get("sliding_window") if is_config(config) else None
