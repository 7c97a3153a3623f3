"""Finding the parameter of each fp32 master at DeepSpeed's stage 0, which stores no names.

A master belongs to a weight that it rounds to. Weights that are alike, such as norms that have hardly moved from 1, are
told apart by their order. What that leaves open is an error.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from dsbackend.checkpoint.deepspeed_format.model import ends
from dsbackend.checkpoint.format.contents import TIED, block_of, some
from dsbackend.log import logger


class UnnamedStateError(Exception):
    """The optimizer's state cannot be matched to parameters."""


class UnnamedMasterError(UnnamedStateError):
    """Neither can the masters, so the weights are known only in 16 bits."""


@dataclass
class Master:
    """One parameter's part of a saved vector."""

    vector: int  # Its position in the group.
    start: int
    values: bytes  # Its ends, by which to know a tied weight's copy on another pipeline stage.
    candidates: list[str]
    name: str = ""


class Matcher:
    def __init__(self, parameters: dict[str, torch.Tensor]) -> None:
        """`parameters` are in the model's order."""
        self._parameters = parameters
        self._alike: dict[Hashable, list[str]] = defaultdict(list)
        for name, weight in parameters.items():
            self._alike[weight.shape, weight.dtype, ends(weight)].append(name)
        self._kinds = list(dict.fromkeys((w.shape, w.dtype) for w in parameters.values() if w.numel()))
        self._positions = {name: position for position, name in enumerate(parameters)}

    def cut(self, number: int, vector: torch.Tensor, is_flat: bool) -> Iterator[Master]:
        """A flat vector holds all of a group's parameters end to end, and any other holds one."""
        flat = vector.detach().reshape(-1)
        at = 0
        kinds = [kind for kind in self._kinds if is_flat or kind[0] == vector.shape]
        while at < len(flat):
            found = [
                name
                for shape, dtype in kinds
                for name in self._alike.get((shape, dtype, ends(flat[at : at + shape.numel()], dtype)), ())
                if at + shape.numel() <= len(flat)
            ]
            if is_flat:  # Its 16-bit weights are usually views of one vector too, and then their offsets tell.
                found = [name for name in found if self._lies_at(name, at, len(flat))] or found
            if not found:
                raise UnnamedStateError("a master weight matches none of the model's weights")
            # A run of ones also starts with a shorter run of ones.
            numel = max(self._parameters[name].numel() for name in found)
            found = [name for name in found if self._parameters[name].numel() == numel]
            yield Master(number, at, ends(flat[at : at + numel]), sorted(found, key=self._positions.__getitem__))
            at += numel

    def name(self, groups: list[list[Master]], known: Sequence[Sequence[str]] | None) -> None:
        """Set every master's name. A group is in the order that `known` gives, or else in the model's."""
        positions = self._positions
        if known is not None:
            positions = {name: position for position, name in enumerate(name for group in known for name in group)}
            for group, members in zip(groups, map(set, known), strict=True):
                for master in group:
                    master.candidates = sorted(members.intersection(master.candidates), key=positions.__getitem__)
                    if not master.candidates:
                        raise UnnamedStateError("a master weight matches none of those named for its group")
        else:  # A pipeline's tied layers come first in the model, on whichever stage they are.
            groups = [sorted(group, key=lambda master: not master.candidates[0].startswith(TIED)) for group in groups]
        masters = [master for group in groups for master in group]
        names = _solve(groups, positions, set())
        if not all(names):
            names = self._solve_with_frozen_blocks(groups, positions, names)
        for master, name in zip(masters, names, strict=True):
            master.name = name

    def _solve_with_frozen_blocks(
        self, groups: list[list[Master]], positions: dict[str, int], names: list[str]
    ) -> list[str]:
        """No file says what was frozen. But a norm is frozen with its block, whose matrices have no masters."""
        masters = [master for group in groups for master in group]
        trained = set(names)
        doubtful = {c for master, name in zip(masters, names, strict=True) if not name for c in master.candidates}
        doubtful -= trained
        is_frozen = {name: name not in trained for name in self._parameters if name not in doubtful}

        def attempts(*rules: set[str]) -> dict[tuple[str, ...], set[str]]:
            fitting = (frozen for frozen in rules if len(doubtful - frozen) == names.count(""))
            return {solved: frozen for frozen in fitting if all(solved := tuple(_solve(groups, positions, frozen)))}

        trained_blocks = {block_of(name) for name, frozen in is_frozen.items() if not frozen}
        frozen_blocks = {block_of(name) for name in is_frozen} - trained_blocks - {""}
        solutions = attempts({name for name in doubtful if block_of(name) in frozen_blocks})
        # In a flat list of layers, a norm goes with the layer before it or with the one after it.
        order = list(self._parameters)
        solutions = solutions or attempts(*(_following_frozen(each, is_frozen) for each in (order, order[::-1])))
        if len(solutions) != 1:
            listed = some([repr(name) for name in order if name in doubtful])
            raise UnnamedMasterError(f"{listed} are equal in 16 bits, so their fp32 masters cannot be told apart")
        ((solved, frozen),) = solutions.items()
        logger.warning(
            f"The checkpoint does not say what was frozen. {some(sorted(frozen))} count as frozen, like the layers "
            "beside them. If that is wrong, name the optimizer's parameters with --groups."
        )
        return list(solved)

    def _lies_at(self, name: str, start: int, length: int) -> bool:
        weight = self._parameters[name]
        return weight.storage_offset() == start and weight.untyped_storage().nbytes() == length * weight.element_size()


def _solve(groups: list[list[Master]], positions: dict[str, int], frozen: set[str]) -> list[str]:
    """For each master in turn, the only name that it can have, or ""."""
    taken = set(frozen)
    names = [[""] * len(group) for group in groups]
    progressed = True
    while progressed:
        progressed = False
        for group, found in zip(groups, names, strict=True):
            if all(found):
                continue
            options = [
                [name] if name else [each for each in master.candidates if each not in taken]
                for master, name in zip(group, found, strict=True)
            ]
            first = _earliest(options, positions.__getitem__)
            last = _earliest([each[::-1] for each in options[::-1]], lambda name: -positions[name])[::-1]
            if first:
                certain = [name if name == other else "" for name, other in zip(first, last, strict=True)]
            else:  # The group is not in the model's order.
                certain = [each[0] if len(each) == 1 else "" for each in options]
            claims = Counter(certain)
            for index, name in enumerate(certain):
                if name and not found[index] and claims[name] == 1:
                    found[index] = name
                    progressed = True
                    taken.add(name)
    return [name for found in names for name in found]


def _earliest(options: list[list[str]], position: Callable[[str], int]) -> list[str]:
    """One of each list, in rising order and as early as can be. Empty if there is no such choice."""
    chosen: list[str] = []
    for names in options:
        index = bisect_right(names, position(chosen[-1]), key=position) if chosen else 0
        if index == len(names):
            return []
        chosen.append(names[index])
    return chosen


def _following_frozen(order: list[str], is_frozen: dict[str, bool]) -> set[str]:
    """Of the names that `is_frozen` lacks, those that follow a frozen one. Any at the start go with the first."""
    found = set()
    follows_frozen = next((is_frozen[name] for name in order if name in is_frozen), False)
    for name in order:
        follows_frozen = is_frozen.get(name, follows_frozen)
        if follows_frozen and name not in is_frozen:
            found.add(name)
    return found
