"""Leaf modules, which stage 3 gathers as one unit. Mark them before `initialize`."""

from collections.abc import Callable, Iterable

from torch import nn

from dsbackend.errors import ConfigError


def z3_leaf_module(module: nn.Module) -> bool:
    """Whether a module is marked as a leaf.

    Args:
        module: Any module.

    Returns:
        True if stage 3 gathers all of it at once.
    """
    return vars(module).get("_z3_leaf", False)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    """List a model's leaves.

    Args:
        model: The model to search.

    Returns:
        The modules that are marked.
    """
    return [module for module in model.modules() if z3_leaf_module(module)]


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    """Mark one module as a leaf, or take the mark away.

    Args:
        model: The module.
        flag: Whether it is a leaf.
    """
    vars(model)["_z3_leaf"] = flag


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Mark the modules of some classes as leaves.

    Args:
        model: The model to search.
        leaf_module_classes: The classes, or their plain or qualified names.
        raise_if_not_found: Whether it is an error if the model has no such module.

    Returns:
        The modules that were marked.
    """
    return _mark_classes(model, list(leaf_module_classes), True, raise_if_not_found)


def unset_z3_leaf_modules(model: nn.Module, leaf_module_classes: Iterable[type | str]) -> list[nn.Module]:
    """Undo `set_z3_leaf_modules`.

    Args:
        model: The model to search.
        leaf_module_classes: The classes, or their plain or qualified names.

    Returns:
        The modules of those classes.
    """
    return _mark_classes(model, list(leaf_module_classes), False, True)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Iterable[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Mark modules as leaves by their names.

    Args:
        model: The model to search.
        module_names: Names as `named_modules` gives them.
        flag: False takes the mark away.
        raise_if_not_found: Whether a name that matches no module is an error.

    Returns:
        The modules that were marked, and the names that matched none.
    """
    return _mark_names(model, list(module_names), str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Iterable[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Mark modules as leaves by how their names end.

    Args:
        model: The model to search.
        module_name_suffixes: The endings.
        flag: False takes the mark away.
        raise_if_not_found: Whether an ending that matches no module is an error.

    Returns:
        The modules that were marked, and the endings that matched none.
    """
    return _mark_names(model, list(module_name_suffixes), str.endswith, flag, raise_if_not_found)


def mark_leaves_by_name(model: nn.Module, names: Iterable[str], suffixes: Iterable[str]) -> None:
    _mark(model, lambda name, _: name in set(names) or name.endswith(tuple(suffixes)), True)


def _mark_classes(model: nn.Module, classes: list[type | str], flag: bool, must_find: bool) -> list[nn.Module]:
    def matches(_name: str, module: nn.Module) -> bool:
        names = ((kind, kind.__name__, f"{kind.__module__}.{kind.__name__}") for kind in type(module).__mro__)
        return any(name in classes for of_one_class in names for name in of_one_class)

    found = _mark(model, matches, flag)
    if must_find and not found:
        raise ConfigError(f"The model has no module of the leaf classes {classes}.")
    return found


def _mark_names(
    model: nn.Module, patterns: list[str], fits: Callable[[str, str], bool], flag: bool, must_find: bool
) -> tuple[list[nn.Module], list[str]]:
    names = [name for name, _ in model.named_modules()]
    missing = [pattern for pattern in patterns if not any(fits(name, pattern) for name in names)]
    if must_find and missing:
        raise ConfigError(f"No module of the model has a name that fits {missing}.")
    return _mark(model, lambda name, _: any(fits(name, pattern) for pattern in patterns), flag), missing


def _mark(model: nn.Module, matches: Callable[[str, nn.Module], bool], flag: bool) -> list[nn.Module]:
    found = [module for name, module in model.named_modules() if matches(name, module)]
    for module in found:
        set_z3_leaf_module(module, flag)
    return found
