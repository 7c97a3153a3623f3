"""Checking that a transformers model computes the same function when its sequence is split.

That holds only if tokens meet nowhere but in the attention function, under a mask that we can rebuild, and if the model
takes its positions from `position_ids`. So we run a copy of the model (see `patching.probe`) on a short padded batch,
and then on each half of it. Each half must give attention, and return, its part of what the full run did.

A model that fails is checked in the same way for the form in which its stacks of layers gather their inputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.errors import UnsupportedError
from dsbackend.log import logger
from dsbackend.parallel.sequence.full_attention import (
    MASKS_DOCUMENTS,
    SINKS,
    WINDOW,
    FullSequence,
    MaskedAttention,
    unread_mask,
)
from dsbackend.parallel.sequence.gathered import own_part, stacks_of
from dsbackend.parallel.sequence.hugging_face import FULL_SEQUENCE, check_model_config, is_seen, why_not_split
from dsbackend.parallel.sequence.ring import attend_in_blocks
from dsbackend.patching.probe import Probe, call_with, probes_for, tensors_in
from dsbackend.patching.transformers import (
    attention_implementation,
    eager_attention,
    is_config,
    replaced_attention,
    supports_sdpa,
)

_IS_REAL = [[0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0]]
_HALVES = (slice(0, 4), slice(4, 8))
_SECOND_DOCUMENT = 6  # Where it starts.
_SHORT_WINDOW = 3


class Form(NamedTuple):
    """How a model must be run, so that it computes the same with split inputs."""

    masks: dict[nn.Module, dict[str, int]]  # What only each attention module's mask tells, by attribute.
    needs_keyword: bool = False  # Its attention gets the model's further keywords, but no `position_ids`.
    needs_mask: bool = True  # Code outside attention reads the `attention_mask`.
    gathering: tuple[nn.Module, ...] = ()  # These run on the full sequence, for the `reason`.
    reason: str = ""


def check_sequence_split(model: Any, degree: int, device: torch.device) -> Form:
    """Raise if no form is right."""
    text = model.config.get_text_config()
    for probe in probes_for(device):
        check = _Check(model, probe)
        try:
            wanted = check.run_full()
        except Exception as error:
            failure = error
            continue
        reason: str | None
        if wanted.shape[:2] != check.shape:
            reason = "its output pools over the positions of a sequence, of which each rank has only some"
        elif not (reason := why_not_split(text) or check.fault or check.fault_of_halves(wanted)):
            check.find_documents()
            return Form(check.masks, check.needs_keyword, check.needs_mask(wanted))
        elif stacks := check.stacks_that_can_gather():
            return Form({}, gathering=stacks, reason=reason)
        raise UnsupportedError(
            f"Sequence parallelism would change what this {type(model).__name__} computes: {reason}. Train it "
            "without sequence parallelism."
        )
    check_model_config(text, degree)
    logger.warning(f"{type(model).__name__} could not be run on a small input, to check its sequence split: {failure}")
    return Form({})


class _Check:
    def __init__(self, model: Any, probe: Probe) -> None:
        self._model = model
        self._probe = probe
        is_eager = attention_implementation(model.config) == "eager" or not supports_sdpa(model)
        self._attention_name = "eager" if is_eager else "sdpa"
        self._is_real = torch.tensor(_IS_REAL, dtype=torch.bool, device=probe.device)
        self._positions = torch.arange(len(_IS_REAL[0]), device=probe.device).expand(len(_IS_REAL), -1)
        self._originals: dict[nn.Module, nn.Module] = {}
        self._calls: list[tuple[list[Tensor], Tensor]] = []  # The full run's inputs and output of each attention.
        self._has_no_positions = False
        self.shape = self._is_real.shape
        self.masks: dict[nn.Module, dict[str, int]] = {}
        self.needs_keyword = False
        self.fault: str | None = None

    def run_full(self) -> Tensor:
        wanted = self._run(slice(None), self._attend_in_full)
        if self._has_no_positions:
            fault, self.fault, self._calls, self.needs_keyword = self.fault, None, [], True
            try:
                self._run(slice(None), self._attend_in_full)
            except TypeError:
                self.fault, self.needs_keyword = fault, False
        return wanted

    def fault_of_halves(self, wanted: Tensor) -> str | None:
        if not all(self._half_agrees(half, wanted) for half in _HALVES):
            return "it counts positions by itself in place of using position_ids, or mixes tokens outside attention"
        return None

    def needs_mask(self, wanted: Tensor) -> bool:
        if attention_implementation(self._model.config) != self._attention_name:
            return True  # Flash attention's mask is only the padding.
        mask = unread_mask(self.shape[0], self.shape[1] // len(_HALVES), self._probe.device)
        return not all(self._half_agrees(half, wanted, attention_mask=mask) for half in _HALVES)

    def find_documents(self) -> None:
        """Whether positions that start again mark documents depends on the family, and on transformers' version."""

        def attend(core: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            mask = args[3]
            is_apart = mask is not None and not is_seen(mask)[0, 0, _SECOND_DOCUMENT, _SECOND_DOCUMENT - 1]
            self.masks.setdefault(self._originals[module], {})[MASKS_DOCUMENTS] = is_apart
            return _attend_as_usual(core, module, *args, **kwargs)

        self._run(slice(None), attend, position_ids=self._positions % _SECOND_DOCUMENT, attention_mask=None)

    def stacks_that_can_gather(self) -> tuple[nn.Module, ...]:
        """The stacks that the model calls, if all that lies outside them treats each token by itself."""
        calls: list[tuple[nn.Module, list[Tensor], Any]] = []
        compared: list[tuple[Tensor, Tensor]] = []

        def record(stack: nn.Module, *args: Any, **kwargs: Any) -> Any:
            output = type(stack).forward(stack, *args, **kwargs)
            calls.append((self._originals[stack], tensors_in((args, kwargs)), output))
            return output

        def replay(remaining: Any, index: int, _stack: nn.Module, *args: Any, **kwargs: Any) -> Any:
            _, inputs, output = next(remaining)
            compared.extend(zip(tensors_in((args, kwargs)), (each[:, _HALVES[index]] for each in inputs), strict=True))
            return own_part(output, self.shape, index, len(_HALVES))

        try:
            wanted = self._run(slice(None), _attend_as_usual, record)
            for index, half in enumerate(_HALVES):
                compared.append(
                    (self._run(half, _attend_as_usual, partial(replay, iter(calls), index)), wanted[:, half])
                )
        except Exception:
            return ()
        is_right = all(self._probe.agree(*both) for both in compared)
        return tuple(dict.fromkeys(stack for stack, *_ in calls)) if is_right else ()

    def _half_agrees(self, half: slice, wanted: Tensor, **changes: Any) -> bool:
        calls = iter(self._calls)
        compared: list[tuple[Tensor, Tensor]] = []

        def attend(_core: Any, _module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
            inputs, output = next(calls)
            compared.extend((found, full[:, :, half]) for found, full in zip(args[:3], inputs, strict=True))
            return output[:, half].clone(memory_format=torch.contiguous_format), None

        try:
            compared.append((self._run(half, attend, **changes), wanted[:, half]))
        except Exception:
            return False
        return all(self._probe.agree(*both) for both in compared)

    def _run(self, part: slice, attend: Any, stack_forward: Callable[..., Any] | None = None, **changes: Any) -> Tensor:
        with self._probe.running(), torch.no_grad(), replaced_attention(self._attention_name, attend):
            copies = self._probe.copy(self._model, attention=self._attention_name)
            self._originals = {copy: module for module, copy in copies.items()}
            self._shorten_windows()
            ids = self._probe.token_ids(*self.shape)[:, part]
            inputs: dict[str, Any] = {
                "position_ids": self._positions[:, part],
                "attention_mask": self._is_real[:, part].long(),
                **changes,
            }
            if stack_forward:
                for stack in stacks_of(self._model):
                    copies[stack].forward = partial(stack_forward, copies[stack])
            elif self.needs_keyword:
                inputs[FULL_SEQUENCE] = True
            outputs = tensors_in(call_with(copies[self._model], ids, inputs, use_cache=False, decoder_input_ids=ids))
            return next((each for each in outputs if each.dim()), outputs[0])  # A router's loss comes first.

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
        wanted = _attend_as_usual(core, module, query, key, value, mask, *args, **kwargs)[0]
        self._calls.append(([query.clone(), key.clone(), value.clone()], wanted.clone()))
        attention = MaskedAttention(core, self._attention_name, module, args, kwargs)
        sequence = FullSequence(self._positions, self._is_real, num_ranks=1)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        scores = attention.scores(query.shape[-1])._replace(dropout=0.0)

        def agrees(window: int | None) -> bool:
            attention.window = window
            if query.shape[:2] != self.shape or key.shape[:2] != self.shape:
                return False
            found = attend_in_blocks(query, key, value, attention.visibility(sequence), scores, attention.sinks)
            return self._probe.agree(found[self._is_real], wanted[self._is_real])

        name = type(module).__name__
        tensors = {key for key, value in kwargs.items() if isinstance(value, Tensor)}
        if "position_ids" not in tensors and FULL_SEQUENCE not in kwargs:
            self._has_no_positions = True
            self.fault = f"{name} does not pass position_ids to the attention function"
        elif tensors - {"position_ids", "cache_position", SINKS}:
            self.fault = f"{name} gives attention a tensor for all its heads, such as a position bias"
        elif not agrees(attention.window):
            original = self._originals[module]
            if (window := _window_of(original)) and agrees(_SHORT_WINDOW):
                self.masks[original] = {WINDOW: window}
            else:
                self.fault = f"the attention_mask of {name} is more than padding, order and a window"
        return wanted, None


def _attend_as_usual(core: Any, *args: Any, **kwargs: Any) -> Any:
    if core is not eager_attention:
        kwargs.pop("softcap", None)  # sdpa refuses it, and it acts on each score alone.
    return core(*args, **kwargs)


def _window_of(module: nn.Module) -> int | None:
    """The window in the config, unless the config derives it from another setting."""
    config = getattr(module, "config", None)
    return vars(config).get("sliding_window") if is_config(config) else None
