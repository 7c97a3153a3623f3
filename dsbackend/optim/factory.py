"""The optimizer and the scheduler that a config names, and checks of those sections that need no model."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from dsbackend.config.values import is_auto
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.log import logger
from dsbackend.optim.arguments import REQUIRED, as_meant, check_arguments, defaults_of, naming_section, suggestion
from dsbackend.optim.kernel_rules import ParamGroup
from dsbackend.optim.muon import ADAM_DEFAULTS, MUON_DEFAULTS, Muon, split_groups
from dsbackend.optim.optimizers import DeepSpeedCPUAdagrad, FusedAdam, FusedLamb, FusedLion
from dsbackend.optim.schedulers import SCHEDULES, WARMUP_TYPES

Params = Mapping[str, Any]

# DeepSpeed's own names, which match in any case. All others are torch's classes.
_NAMES = {name.lower(): name for name in ("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "Muon")}
_NO_COMPRESSION = "the 1-bit optimizers are gone from DeepSpeed too. Use {}, without the keys for compression."
_BUILD_WITH_MUP = "build it with the mup package yourself, and pass it as initialize(optimizer=...)."
_REFUSED = {
    "onebitadam": _NO_COMPRESSION.format("Adam"),
    "zerooneadam": _NO_COMPRESSION.format("Adam"),
    "onebitlamb": _NO_COMPRESSION.format("Lamb"),
    "muadam": _BUILD_WITH_MUP,
    "muadamw": _BUILD_WITH_MUP,
    "musgd": _BUILD_WITH_MUP,
    "lbfgs": "it evaluates the loss again inside its step, which the engine cannot do. Use Adam or SGD.",
    "sparseadam": "it needs sparse gradients, and the engine reduces dense ones. Use Adam.",
}

# Keys that choose a class or its state's dtype in DeepSpeed, and are not passed on.
_HOST_KEYS = {"fp32_optimizer_states": True}
_ADAM_KEYS = {"adam_w_mode": True, "torch_adam": False, **_HOST_KEYS}
_MUON_KEYS = {**ADAM_DEFAULTS, **MUON_DEFAULTS, **_ADAM_KEYS, "muon_lr": 0.0, "adam_lr": 0.0, "per_head_muon": False}


def build_optimizer(
    type: str, params: Params, model_parameters: Iterable[Any], names: Mapping[Any, str] | None = None
) -> Optimizer:
    """Build the config's optimizer over parameters or group dicts. Muon finds the embeddings by their `names`."""
    groups = list(model_parameters)
    if not groups:
        raise ConfigError(f"optimizer.type is {type!r}, but the model has no parameters for it to train.")
    return _build_optimizer(type, params, groups if isinstance(groups[0], dict) else [{"params": groups}], names or {})


def check_optimizer(type: str, params: Params, auto: Collection[str] = ()) -> None:
    """Raise what `build_optimizer` would. The keys in `auto`, and values of "auto", are not checked."""
    given, auto = _without_auto(params, auto)
    _build_optimizer(type, given, [{"params": [_stub(2, 2), _stub(2)]}], {}, auto)


def build_scheduler(type: str, params: Params, optimizer: Optimizer) -> Any:
    """Build the config's scheduler: one of DeepSpeed's five, or a class of `torch.optim.lr_scheduler`."""
    constructor = _scheduler_class(type)
    given = as_meant(params)
    check_arguments("scheduler", type, given, defaults_of(constructor), auto=())
    if (ramp := given.get("warmup_type", "log")) not in WARMUP_TYPES:  # The classes fall back, as DeepSpeed's do.
        raise ConfigError(f"scheduler.params.warmup_type is {ramp!r}. {suggestion(ramp, WARMUP_TYPES)}")
    with naming_section("scheduler", type, given):
        return constructor(optimizer, **given)


def check_scheduler(type: str, params: Params, auto: Collection[str] = ()) -> None:
    """Raise what `build_scheduler` would. The keys in `auto`, and values of "auto", are not checked."""
    given, auto = _without_auto(as_meant(params), auto)
    defaults = defaults_of(_scheduler_class(type))
    check_arguments("scheduler", type, given, defaults, auto)
    if auto and type not in SCHEDULES:
        return  # No one placeholder suits the arguments of all of torch's classes.
    placeholders = {key: 1 for key in auto if defaults[key] is REQUIRED}
    num_groups = max([1, *(len(value) for value in given.values() if isinstance(value, list))])
    build_scheduler(type, {**given, **placeholders}, FusedAdam([{"params": [_stub(1)]} for _ in range(num_groups)]))


def _build_optimizer(
    type: str, params: Params, groups: list[ParamGroup], names: Mapping[Any, str], auto: Collection[str] = ()
) -> Optimizer:
    name = _optimizer_name(type)
    given = as_meant(params)
    if "max_grad_norm" in given or "max_grad_norm" in auto:
        raise ConfigError(
            f"optimizer.params.max_grad_norm is {given.get('max_grad_norm', 'auto')!r}, but the engine does the "
            "clipping. Move the value to the top-level key gradient_clipping."
        )
    if name == "Muon":
        return _build_muon(given, groups, names, auto)

    decoupled = name == "AdamW" or given.get("adam_w_mode", True)
    constructor, engine_keys = _optimizer_class(name, given, decoupled)
    check_arguments("optimizer", type, given, {**defaults_of(constructor), **engine_keys}, auto)
    arguments = {key: _as_tuple(value) for key, value in given.items() if key not in engine_keys}
    if constructor is FusedAdam:
        arguments["adam_w_mode"] = decoupled
    with naming_section("optimizer", type, given):
        return constructor(groups, **arguments)


def _optimizer_name(type: str) -> str:
    if type.lower() in _REFUSED:
        raise UnsupportedError(f"optimizer.type is {type!r}, which dsbackend does not have: {_REFUSED[type.lower()]}")
    name = _NAMES.get(type.lower(), type)
    known = [*_NAMES.values(), *(name for name in _subclasses(torch.optim, Optimizer) if name.lower() not in _REFUSED)]
    if name not in known:
        raise ConfigError(f"optimizer.type is {type!r}, which is not an optimizer. {suggestion(type, known)}")
    return name


def _optimizer_class(name: str, given: Params, decoupled: bool) -> tuple[Callable[..., Optimizer], Params]:
    """The class, and the keys that are read here in place of being passed to it."""
    if name in ("Adam", "AdamW"):
        torch_class = torch.optim.AdamW if decoupled else torch.optim.Adam
        return torch_class if given.get("torch_adam") else FusedAdam, _ADAM_KEYS
    if name == "Adagrad" and given.keys() & {"amsgrad", *_HOST_KEYS}:
        return DeepSpeedCPUAdagrad, {}
    if name == "Lion":
        return FusedLion, _HOST_KEYS
    return FusedLamb if name == "Lamb" else getattr(torch.optim, name), {}


def _build_muon(given: Params, groups: list[ParamGroup], names: Mapping[Any, str], auto: Collection[str]) -> Muon:
    # DeepSpeed accepts any key here, so only one that looks like a misspelling of ours is a reason to stop.
    for key in sorted({*given, *auto} - _MUON_KEYS.keys()):
        if meant := difflib.get_close_matches(key.lower(), _MUON_KEYS, n=1, cutoff=0.8):
            raise ConfigError(f"optimizer.params.{key} is not an argument of Muon. Did you mean {meant[0]!r}?")
        logger.warning(f"optimizer.params.{key} has no effect: Muon has no such key.")
    given = {key: _as_tuple(value) for key, value in given.items() if key in _MUON_KEYS}
    check_arguments("optimizer", "Muon", given, _MUON_KEYS, auto=())
    if given.get("per_head_muon"):
        raise UnsupportedError(
            "optimizer.params.per_head_muon is true, but dsbackend orthogonalizes whole matrices only. Leave it out."
        )
    muon, adam = _muon_half(given, MUON_DEFAULTS, "muon_lr"), _muon_half(given, ADAM_DEFAULTS, "adam_lr")
    with naming_section("optimizer", "Muon", given):
        return Muon(split_groups(groups, names, muon, adam), given.get("adam_w_mode", True))


def _muon_half(given: Params, defaults: ParamGroup, lr_key: str) -> ParamGroup:
    settings = {key: given.get(key, default) for key, default in defaults.items()}
    return {**settings, "lr": given.get(lr_key, settings["lr"])}


def _scheduler_class(type: str) -> Callable[..., Any]:
    known = {**_subclasses(lr_scheduler, lr_scheduler.LRScheduler), **SCHEDULES}
    if type not in known:
        raise ConfigError(f"scheduler.type is {type!r}, which is not a scheduler. {suggestion(type, known)}")
    return known[type]


def _subclasses(module: object, base: type) -> dict[str, type]:
    public = {name: member for name, member in vars(module).items() if isinstance(member, type) and name[0] != "_"}
    return {name: member for name, member in public.items() if issubclass(member, base) and member is not base}


def _without_auto(params: Params, auto: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    left = sorted({*auto, *(key for key, value in params.items() if is_auto(value))})
    return {key: value for key, value in params.items() if key not in left}, left


def _as_tuple(value: Any) -> Any:
    # torch's Adam refuses betas such as [0, 0.99], which mix an integer and a float.
    if isinstance(value, list):
        return tuple(float(item) if isinstance(item, int) else item for item in value)
    return value


def _stub(*shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(shape, dtype=torch.float32, device="cpu"))
