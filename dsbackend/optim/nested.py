"""Optimizers that wrap others, and the part of an optimizer's own `state_dict()` that belongs to no parameter.

Per-parameter state is sharded with the parameters, whichever of the nested optimizers holds it. The rest is taken from
`state_dict()` while that state is hidden, so it is what the class itself chose to save.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from dsbackend._torch_private import tree_leaves
from dsbackend.optim.kernel_rules import ParamGroup

_MEMBERS = ("params", "param_names")
_PLAIN = (bool, int, float, str, type(None))


def nested_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The optimizer and those among its attributes, outer before inner, by the prefix of their state's names."""
    found: dict[str, Optimizer] = {}
    seen: set[int] = set()

    def visit(prefix: str, part: Optimizer) -> None:
        found[prefix] = part
        seen.add(id(part))
        for name, value in vars(part).items():
            items = list(value.values()) if isinstance(value, dict) else value
            named = {f"{name}.{n}": item for n, item in enumerate(items)} if isinstance(items, list | tuple) else {}
            for path, item in (named or {name: value}).items():
                if isinstance(item, Optimizer) and id(item) not in seen:
                    visit(f"{prefix}{path}/", item)

    visit("", optimizer)
    return found


def with_own_state(parts: Mapping[str, Optimizer]) -> dict[str, Optimizer]:
    """Less those that have no `state`, or show the one of an optimizer around them."""
    first: dict[int, str] = {}
    for prefix, part in parts.items():
        if hasattr(part, "state"):
            first.setdefault(id(part.state), prefix)
    return {prefix: parts[prefix] for prefix in first.values()}


def distinct_groups(parts: Iterable[Optimizer]) -> list[ParamGroup]:
    """A wrapper often shows the same dicts as the optimizer within."""
    return list({id(group): group for part in parts for group in part.param_groups}.values())


@contextmanager
def groups_limited_to(parts: Iterable[Optimizer], params: Collection[Tensor]) -> Iterator[None]:
    """Within it the groups have only these parameters, and their names."""
    kept = set(map(id, params))
    hidden = [(group, {key: group[key] for key in _MEMBERS if key in group}) for group in distinct_groups(parts)]
    try:
        for group, lists in hidden:
            is_kept = [id(param) in kept for param in group["params"]]
            group.update({key: list(compress(items, is_kept)) for key, items in lists.items()})
        yield
    finally:
        for group, lists in hidden:
            group.update(lists)


def split_name(name: str) -> tuple[str, str]:
    """The prefix of the optimizer that holds a piece of state, and its own name for it."""
    head, slash, key = name.rpartition("/")
    return head + slash, key


def extra_state_dict(optimizer: Optimizer, left_out: Collection[str]) -> Any:
    """None if the per-parameter state and the groups' plain settings are all there is.

    Groups lose their members, the settings in `left_out`, and objects such as functions, which the job makes anew.
    """
    with _parameter_states_hidden(optimizer):
        state_dict = optimizer.state_dict()
    is_plain = (
        len(with_own_state(nested_optimizers(optimizer))) <= 1
        and isinstance(state_dict, dict)
        and state_dict.keys() <= {"state", "param_groups"}
        and not state_dict.get("state")
        and not any(_holds_state(optimizer, group) for group in optimizer.param_groups)
    )
    return None if is_plain else _stripped(state_dict, (*_MEMBERS, *left_out))


def load_extra_state_dict(optimizer: Optimizer, saved: Any) -> None:
    """Afterwards the per-parameter state is as before, and the groups and `state` are the same objects."""
    with _parameter_states_hidden(optimizer):
        parts = nested_optimizers(optimizer).values()
        held = [(part, part.param_groups, list(part.param_groups), getattr(part, "state", None)) for part in parts]
        optimizer.load_state_dict(_completed(saved, optimizer.state_dict()))
        # torch makes new ones, but schedulers, wrappers and user code hold the old.
        for part, groups, members, state in reversed(held):
            for group, loaded in zip(members, part.param_groups, strict=True):
                group.update(loaded)
            groups[:] = members
            if part.param_groups is not groups:
                part.param_groups = groups
            if state is not None and part.state is not state:
                state.update(part.state)
                part.state = state


def has_arrays(tree: Any) -> bool:
    return any(getattr(leaf, "ndim", 0) for leaf in tree_leaves(tree))


@contextmanager
def _parameter_states_hidden(optimizer: Optimizer) -> Iterator[None]:
    params = {param for group in optimizer.param_groups for param in group["params"]}
    # torch's `state_dict` fails on the state of a parameter that has left the groups, such as a replaced head's.
    params.update(key for key in getattr(optimizer, "state", ()) if isinstance(key, Parameter))
    parts = with_own_state(nested_optimizers(optimizer)).values()
    hidden = [(part, {key: part.state.pop(key) for key in list(part.state) if key in params}) for part in parts]
    try:
        yield
    finally:
        for part, states in hidden:
            part.state.update(states)


def _holds_state(optimizer: Optimizer, group: ParamGroup) -> bool:
    """Some optimizers keep running sums in their groups."""
    settings = {*_MEMBERS, "initial_lr", *getattr(optimizer, "defaults", ())}
    return any(_has_tensors(value) for key, value in group.items() if key not in settings)


def _has_tensors(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(tree))


def _is_data(tree: Any) -> bool:
    return all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in tree_leaves(tree))


def _stripped(tree: Any, left_out: Collection[str]) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_stripped(item, left_out) for item in tree)
    if type(tree) is not dict:
        return tree
    tree = {key: value if key == "param_groups" else _stripped(value, left_out) for key, value in tree.items()}
    if "param_groups" in tree:
        tree["param_groups"] = [
            {key: value for key, value in group.items() if key not in left_out and _is_data(value)}
            for group in tree["param_groups"]
        ]
    return tree


def _completed(saved: Any, current: Any) -> Any:
    """Undo `_stripped`, with what this job's optimizer has now. A rank's share of a group depends on the layout."""
    if type(saved) in (list, tuple) and type(current) is type(saved) and len(saved) == len(current):
        return type(saved)(map(_completed, saved, current))
    if type(saved) is not dict or not isinstance(current, dict):
        return saved
    tree = {key: _completed(value, current.get(key)) for key, value in saved.items()}
    if "param_groups" in saved and "param_groups" in current:
        ours, theirs = current["param_groups"], saved["param_groups"]
        if len(ours) != len(theirs):
            raise ValueError(f"the saved optimizer has {len(theirs)} parameter groups, and this one {len(ours)}")
        tree["param_groups"] = [own | group for own, group in zip(ours, theirs, strict=True)]
    return tree
